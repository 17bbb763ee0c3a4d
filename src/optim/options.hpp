#pragma once

#include <cstdint>

#include "comm/communicator.hpp"
#include "comm/world.hpp"
#include "core/device.hpp"
#include "kernels/optimizer_ops.hpp"

namespace lockstep {

enum class Reduction : std::uint8_t {
  /// Each rank gets the sum of its own shard.
  scatter,
  /// Each rank gets the whole sum.
  allreduce,
};

struct StepOptions {
  AdamWOptions adamw{};
  DType weight_dtype = DType::fp32;
  /// Gradients are kept, and travel, in this type.
  DType gradient_dtype = DType::fp32;
  Reduction reduction = Reduction::scatter;
  /// ZeRO-1. Otherwise every rank holds and updates all of the state.
  bool sharded = true;
  Index bucket_elements = Index{1} << 20;
  /// Reduce finished buckets while backward goes on.
  bool overlap = true;
  /// step() returns before the weights are gathered, and Parameters::weight() waits for each.
  bool defer_gather = false;

  /// With 0, the gradient is the mean over ranks. Otherwise backward divides its summed loss by
  /// this, and tallies the valid tokens; the gradient is then the mean over those.
  double nominal_tokens = 0;
  /// Tallies in a step, over all ranks.
  Index micro_batches = 0;

  /// The reference check runs on the first applied step and every so many after; 0 for never.
  Index check_every = 500;

  bool every_rank_has_sum() const { return reduction == Reduction::allreduce || !sharded; }
};

/// Throws InputError that names the first bad option, as the command line spells it.
void validate(const StepOptions& options);

/// What a step runs on. All of it must outlive the optimizer.
struct StepContext {
  const World& world;
  Device& device;
  /// The stream that computes gradients and uses weights.
  Stream& stream;
  Communicator& communicator;
  OptimizerOps& ops;
};

}  // namespace lockstep
