#pragma once

#include "lockstep/rope.hpp"
#include "model/hf/config_fields.hpp"

namespace lockstep {

/// transformers 4 reads `rope_theta` and `rope_scaling`, and 5 `rope_parameters` too.
Rope read_rope(const ConfigFields& fields, Index context);
/// As transformers 5 writes `rope_parameters`.
Json json_of(const Rope& rope);

}  // namespace lockstep
