#pragma once

#include "optim/rules/update_rule.hpp"

namespace lockstep {

const UpdateRule& adamw_rule(bool amsgrad = false, DType moments = DType::fp32);

}  // namespace lockstep
