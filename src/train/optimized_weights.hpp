#pragma once

#include <vector>

#include "core/param_access.hpp"
#include "lockstep/sharded_adamw.hpp"

namespace lockstep {

/// Asks for a model's tensors in the optimizer's flat buffers.
std::vector<Parameter> flat_parameters(const std::vector<ParamSpec>& specs, DType weights,
                                       DType gradients);

/// Shows a model the optimizer's buffers. A step's first write to a gradient replaces it, so
/// nothing is ever zeroed.
class OptimizedWeights final : public Parameters {
 public:
  OptimizedWeights(ShardedAdamW& optimizer, Index tensors, Reduction reduction);

  void begin_micro_batch(bool is_last) { is_final_ = is_last || is_ordered_; }
  void end_micro_batch();
  /// Steps on the gradients that were written, of which this rank may have none.
  StepReport step(const StepOptions& options);

  TensorView weight(ParamId id) override { return matrix_view(optimizer_.weight(id)); }
  GradientSlot gradient(ParamId id) override;
  void finish_gradient(ParamId id) override;
  bool are_adjacent(ParamId first, ParamId second) const override {
    return second == first + 1 && abuts_next_[first];
  }

 private:
  void mark_missing_grads();

  ShardedAdamW& optimizer_;
  std::vector<bool> written_;
  std::vector<bool> abuts_next_;
  bool is_ordered_;
  /// Nothing will be added to what this micro-batch writes.
  bool is_final_ = false;
};

}  // namespace lockstep
