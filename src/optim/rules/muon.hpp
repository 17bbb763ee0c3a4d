#pragma once

#include "optim/rules/update_rule.hpp"

namespace lockstep {

/// For tensors of two dimensions. Both types are fp32 or bf16.
const UpdateRule& muon_rule(DType iterations, DType momentum);

}  // namespace lockstep
