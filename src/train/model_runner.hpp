#pragma once

#include <span>
#include <vector>

#include "core/device_array.hpp"
#include "model/language_model.hpp"
#include "runtime/runtime.hpp"
#include "train/batch_feeder.hpp"

namespace lockstep {

/// Runs a model's forward and backward passes on this rank's device.
class ModelRunner {
 public:
  /// No micro-batch will have more than `most_tokens`.
  ModelRunner(const Runtime& runtime, const LanguageModel& model, ParamAccess& parameters,
              DType dtype, Index most_tokens, Recompute recompute = Recompute::nothing);

  /// Forward and backward over some windows.
  void train(const Windows& windows, Range positions, const Objective& objective);
  /// The loss over one epoch, shared out among the ranks. Collective.
  LossTally evaluate(const Windows& windows);
  /// For the token that follows `context`. The model must be in fp32.
  std::vector<float> next_logits(std::span<const Token> context);

 private:
  ForwardContext context_for(const Batch& batch, const Objective& objective);

  const Runtime& runtime_;
  const LanguageModel& model_;
  ParamAccess& parameters_;
  DType dtype_;
  Index most_tokens_;
  Recompute recompute_;
  ActivationPool pool_;
  BatchFeeder feeder_;
  DeviceArray<LossTally> tally_;
  StreamGuard guard_{runtime_.stream()};
};

}  // namespace lockstep
