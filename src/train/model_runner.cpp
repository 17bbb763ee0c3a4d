#include "train/model_runner.hpp"

#include <algorithm>

namespace lockstep {

ModelRunner::ModelRunner(const Runtime& runtime, const LanguageModel& model,
                         ParamAccess& parameters, DType dtype, Index most_tokens,
                         Recompute recompute, std::uint64_t dropout_seed)
    : runtime_(runtime),
      model_(model),
      parameters_(parameters),
      dtype_(dtype),
      most_tokens_(most_tokens),
      recompute_(recompute),
      dropout_seed_(dropout_seed),
      pool_(runtime.device()),
      feeder_(runtime.device(), runtime.stream(), most_tokens),
      tally_(runtime.device(), runtime.stream(), {LossTally{}}) {}

ForwardContext ModelRunner::context_for(const Batch& batch, const Objective& objective) {
  return {runtime_.stream(),
          runtime_.model_ops(),
          parameters_,
          pool_,
          dtype_,
          batch,
          objective,
          objective.loss_scale != nullptr,
          most_tokens_,
          runtime_.backend().sizes.logit_elements,
          recompute_};
}

void ModelRunner::train(const SequenceSeries& series, Range positions, Objective objective) {
  if (objective.tally == nullptr) objective.tally = tally_.data();
  const auto as = [&](Work work, const auto& part) {
    const Phase phase(runtime_.device(), work);
    return part();
  };
  ForwardContext context =
      context_for(as(Work::data, [&] { return feeder_.feed(series, positions); }), objective);
  context.batch.first_token = positions.begin * series.seq_len();
  context.seed = dropout_seed_;
  as(Work::forward, [&] { model_.forward(context); });
  as(Work::backward, [&] { model_.backward(context); });
}

std::optional<LossTally> ModelRunner::evaluate(const SequenceSeries& series,
                                               const Evaluation& how) {
  const HostGroup& world = runtime_.world();
  const Index batch = most_tokens_ / series.seq_len();
  const Range all = how.positions.value_or(Range{0, series.count()});
  tally_.upload(runtime_.stream(), {LossTally{}});
  // Under ZeRO-3 each round has its all-gathers, in which a rank with no batch left takes part too.
  for (Index round = 0; round < ceil_div(all.size(), batch * world.size()); ++round) {
    if (how.is_interrupted && std::ranges::max(world.all_gather(how.is_interrupted() ? 1 : 0)) > 0)
      return std::nullopt;
    const Index index = round * world.size() + world.rank();
    const Range positions = piece_of(all, batch, index);
    series.prefetch(piece_of(all, batch, index + world.size()));
    if (!positions.empty()) {
      ForwardContext context =
          context_for(feeder_.feed(series, positions), {.tally = tally_.data()});
      if (how.watch) context.watch = &how.watch;
      model_.forward(context);
    }
    parameters_.end_inference();
  }

  LossTally total;
  for (const LossTally& part : world.all_gather(tally_.download(runtime_.stream()).front())) {
    total.loss += part.loss;
    total.count += part.count;
  }
  return total;
}

std::vector<float> ModelRunner::next_logits(std::span<const Token> context) {
  require(dtype_ == DType::fp32, "logits can be read from an fp32 model only");
  const bool goes_on = context.size() > cached_tokens_.size() &&
                       std::ranges::equal(cached_tokens_, context.first(cached_tokens_.size()));
  cache_.length = goes_on ? std::ssize(cached_tokens_) : 0;
  ForwardContext pass = context_for(feeder_.feed(context.subspan(cache_.length)), {});
  pass.cache = &cache_;
  const Activation logits = model_.next_logits(pass);
  cached_tokens_.assign(context.begin(), context.end());
  return download(runtime_.stream(), logits.view.as<float>(), logits.view.size());
}

}  // namespace lockstep
