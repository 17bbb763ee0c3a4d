#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "core/device_array.hpp"
#include "model/language_model.hpp"
#include "runtime/runtime.hpp"
#include "train/data/batch_feeder.hpp"

namespace lockstep {

/// Runs a model's forward and backward passes on this rank's device.
class ModelRunner {
 public:
  /// No micro-batch will have more than `most_tokens`.
  ModelRunner(const Runtime& runtime, const LanguageModel& model, ParamAccess& parameters,
              DType dtype, Index most_tokens, Recompute recompute = Recompute::nothing,
              std::uint64_t dropout_seed = 0);

  /// Forward and backward over some sequences. Without a tally, the loss is dropped.
  void train(const SequenceSeries& series, Range positions, Objective objective);

  struct Evaluation {
    /// By default one epoch.
    std::optional<Range> positions{};
    /// If this holds on any rank, all give up.
    std::function<bool()> is_interrupted{};
    /// As ForwardContext::watch.
    std::function<void(TensorView)> watch{};
  };
  /// The loss over some sequences, shared out among the ranks; or nothing, if they gave up.
  /// Collective.
  std::optional<LossTally> evaluate(const SequenceSeries& series, const Evaluation& how);
  LossTally loss_over(const SequenceSeries& series, Range positions) {
    return evaluate(series, {.positions = positions}).value_or(LossTally{});
  }

  /// For the token that follows `context`. The model must be in fp32. If the last call's context
  /// begins this one, only the rest is computed.
  std::vector<float> next_logits(std::span<const Token> context);

 private:
  ForwardContext context_for(const Batch& batch, const Objective& objective);

  const Runtime& runtime_;
  const LanguageModel& model_;
  ParamAccess& parameters_;
  DType dtype_;
  Index most_tokens_;
  Recompute recompute_;
  std::uint64_t dropout_seed_;
  ActivationPool pool_;
  KeyValueCache cache_;
  std::vector<Token> cached_tokens_;
  BatchFeeder feeder_;
  DeviceArray<LossTally> tally_;
  StreamGuard guard_{runtime_.stream()};
};

}  // namespace lockstep
