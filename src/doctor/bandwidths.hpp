#pragma once

#include <string>
#include <vector>

#include "optim/step_context.hpp"

namespace lockstep::doctor {

struct Timing {
  std::string transfer;
  /// The size of the array. A copy reads and writes this much.
  Index bytes;
  /// The median, of the slowest rank's times, while all ranks do the same.
  double seconds;
};

/// Times copies and collectives of about `bytes`, and a tiny all-reduce. Collective.
std::vector<Timing> time_transfers(const StepContext& context, Index bytes);

/// FLOP/s of a matmul of square matrices that suit arrays of `bytes`, while all ranks do the same.
double matmul_rate(const StepContext& context, ModelOps& ops, DType dtype, Index bytes);

}  // namespace lockstep::doctor
