#pragma once

#include <vector>

#include "core/param_access.hpp"
#include "lockstep/sharded_adamw.hpp"
#include "runtime/optimizer_internals.hpp"

namespace lockstep {

/// Asks for a model's tensors in the optimizer's flat buffers.
std::vector<Parameter> flat_parameters(const std::vector<ParamSpec>& specs, DType weights,
                                       DType gradients);

/// Shows a model the optimizer's buffers. A step's first write to a gradient replaces it, so
/// nothing is ever zeroed.
class OptimizedWeights final : public ParamAccess {
 public:
  /// `parameters` are those of flat_parameters(), and must outlive it.
  OptimizedWeights(ShardedAdamW& optimizer, const std::vector<Parameter>& parameters,
                   bool has_rounds);

  void begin_micro_batch(bool is_last) { is_final_ = is_last || has_rounds_; }
  void end_micro_batch();
  /// Ends a micro-batch that ShardedAdamW::begin_audit() began.
  std::vector<int> end_audit();
  ParamId last_acquired() const { return last_acquired_; }
  /// Steps on the gradients that were written, of which this rank may have none.
  StepReport step(const StepOptions& options);

  const Shape& shape(ParamId id) const override {
    return std::get<Flat>(parameters_[id].value).shape;
  }
  bool requires_grad(ParamId id) const override { return !parameters_[id].frozen; }
  bool is_followed_by_next(ParamId id) const override {
    return detail::OptimizerInternals{optimizer_}.is_followed_by_next(id);
  }
  void end_inference() override { optimizer_.end_inference(); }
  GradientSlot gradient(ParamId id) override;
  void gradient_ready(ParamId id) override;

 private:
  // The optimizer prefetches by its own schedule, which is the same on all ranks.
  TensorView lend_weight(ParamId id) override {
    last_acquired_ = id;
    return matrix_view(optimizer_.acquire_weight(id));
  }
  void release_weight(ParamId id) noexcept override { optimizer_.release_weight(id); }
  void mark_missing_grads();

  ShardedAdamW& optimizer_;
  const std::vector<Parameter>& parameters_;
  std::vector<bool> written_;
  bool has_rounds_;
  /// Nothing will be added to what this micro-batch writes.
  bool is_final_ = false;
  ParamId last_acquired_ = 0;
};

}  // namespace lockstep
