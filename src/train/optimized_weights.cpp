#include "train/optimized_weights.hpp"

namespace lockstep {

std::vector<Parameter> flat_parameters(const std::vector<ParamSpec>& specs, DType weights,
                                       DType gradients) {
  std::vector<Parameter> parameters;
  parameters.reserve(specs.size());
  for (const ParamSpec& spec : specs) {
    parameters.push_back({.name = spec.name,
                          .value = Flat{spec.shape, weights, spec.padding()},
                          .grad = Flat{spec.shape, gradients, spec.padding()},
                          .decay = spec.decay,
                          .frozen = spec.frozen,
                          .uses = spec.uses,
                          .unit = spec.unit,
                          .saved = !spec.frozen});
  }
  return parameters;
}

OptimizedWeights::OptimizedWeights(ShardedAdamW& optimizer,
                                   const std::vector<Parameter>& parameters, bool has_rounds)
    : optimizer_(optimizer),
      parameters_(parameters),
      written_(parameters.size()),
      has_rounds_(has_rounds) {}

GradientSlot OptimizedWeights::gradient(ParamId id) {
  const GradientSlot slot{matrix_view(optimizer_.gradient(id)), written_[id]};
  written_[id] = true;
  return slot;
}

void OptimizedWeights::gradient_ready(ParamId id) {
  if (is_final_ && written_[id]) optimizer_.finish_gradient(id);
}

void OptimizedWeights::mark_missing_grads() {
  for (ParamId id = 0; id < std::ssize(written_); ++id) {
    if (!written_[id]) optimizer_.no_gradient(id);
    written_[id] = false;
  }
}

void OptimizedWeights::end_micro_batch() {
  if (!has_rounds_) return;
  mark_missing_grads();
  optimizer_.end_micro_batch();
}

std::vector<int> OptimizedWeights::end_audit() {
  mark_missing_grads();
  return optimizer_.end_audit();
}

StepReport OptimizedWeights::step(const StepOptions& options) {
  if (!has_rounds_) mark_missing_grads();
  return optimizer_.step(options);
}

}  // namespace lockstep
