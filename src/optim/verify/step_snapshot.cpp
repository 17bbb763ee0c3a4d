#include "optim/verify/step_snapshot.hpp"

#include <utility>

#include "core/cpu/cpu_device.hpp"

namespace lockstep {
namespace {

StepSnapshot::Request request_of(const StepContext& context, const ReferenceCheck::Subject& subject,
                                 const StepOptions& step) {
  LossTally own{0, static_cast<double>(step.count.value_or(0))};
  for (const LossTally& tally :
       download(context.stream, subject.ledger.tallies(), subject.options.tallies)) {
    own = {own.loss + tally.loss, own.count + tally.count};
  }
  return {own, step.count.has_value(), step.gradient_scale.value_or(0), step.skip,
          step.max_norm.value_or(-1)};
}

}  // namespace

StepSnapshot::StepSnapshot(const StepContext& context, const ReferenceCheck::Subject& subject,
                           const std::vector<Piece>& pieces, const StepOptions& step)
    : counters(subject.state.counts().counters()),
      update_counts(subject.state.counts().update_counts()),
      requests(context.world.all_gather(request_of(context, subject, step))) {
  const NormHistory history = subject.state.counts().history();
  for (Index i = 0; i < history.size(); ++i) recent_norms.push_back(history[i]);
  Index bytes = 0;
  for (const Piece& piece : pieces) {
    state.emplace_back();
    for (const NamedState& named : state_of(subject.layout, piece.tensor)) {
      const bool is_held = subject.state.holds(context.world.rank(), piece);
      state.back().push_back(is_held ? subject.state.view(named, piece.elements)
                                     : TensorView{.dtype = named.dtype});
      bytes += state.back().back().bytes();
    }
  }
  memory_ = context.world.run_and_sync_errors([&] { return allocate_host_memory(bytes); });
  const StreamGuard guard(context.stream);
  auto* next = memory_.as<std::byte>();
  for (std::vector<TensorView>& views : state) {
    for (TensorView& view : views) {
      if (!view.is_given()) continue;
      context.stream.copy(next, view.data, view.bytes());
      view.data = std::exchange(next, next + view.bytes());
    }
  }
  context.stream.synchronize();
  for (ParamId id = 0; id < subject.layout.tensor_count(); ++id) {
    const bool frozen = subject.layout.tensors()[id].format.frozen();
    has_gradient.push_back(!frozen && subject.reducer.has_gradient(id) ? 1 : 0);
  }
}

}  // namespace lockstep
