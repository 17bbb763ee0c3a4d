#include "optim/verify/step_snapshot.hpp"

#include <utility>

#include "core/cpu/cpu_device.hpp"
#include "optim/verify/sample_sender.hpp"

namespace lockstep {
namespace {

StepSnapshot::Request request_of(const StepContext& context, const ReferenceCheck::Subject& subject,
                                 const StepOptions& step) {
  LossTally own{0, static_cast<double>(step.count.value_or(0))};
  for (const LossTally& tally :
       download(context.stream, subject.ledger.tallies(), subject.options.tallies)) {
    own = {own.loss + tally.loss, own.count + tally.count};
  }
  return {own, step.count.has_value(), step.gradient_scale.value_or(0), step.skip};
}

}  // namespace

StepSnapshot::StepSnapshot(const StepContext& context, const ReferenceCheck::Subject& subject,
                           const StepOptions& step)
    : counters(subject.state.counts().counters()),
      update_counts(subject.state.counts().update_counts()),
      requests(context.world.all_gather(request_of(context, subject, step))),
      memory_(context.world.run_and_sync_errors(
          [&] { return allocate_host_memory(bytes(subject.layout, subject.options)); })) {
  const StreamGuard guard(context.stream);
  auto* next = memory_.as<std::byte>();
  const auto copy_of = [&](TensorView view) {
    if (!view.is_given()) return view;
    context.stream.copy(next, view.data, view.bytes());
    view.data = std::exchange(next, next + view.bytes());
    return view;
  };

  std::string flags;
  for (ParamId id = 0; id < subject.layout.tensor_count(); ++id) {
    const bool frozen = subject.layout.tensors()[id].format.frozen();
    flags.push_back(!frozen && subject.reducer.has_gradient(id) ? 'y' : 'n');
    if (frozen) continue;
    const std::vector<NamedState> states = state_of(subject.layout, id);
    for (const Piece& piece : subject.layout.pieces_of(id, SampleSender::kLongestPiece)) {
      Part& part = parts.emplace_back(Part{piece});
      if (subject.options.reduction != Reduction::ordered)
        part.gradient = copy_of(subject.storage.gradients(id, piece.elements));
      part.state.resize(states.size());
      if (!subject.state.holds(context.world.rank(), piece)) continue;
      for (const NamedState& state : states)
        part.state[state.index] = copy_of(subject.state.view(state, piece.elements));
    }
  }
  context.stream.synchronize();
  has_gradient = context.world.all_gather(flags);
}

Index StepSnapshot::bytes(const ParamLayout& layout, const Options& options) {
  Index total = 0;
  for (const auto& [format, elements, buckets] : layout.segments()) {
    if (format.frozen()) continue;
    const Index held = options.sharded ? elements.size() / layout.ranks() : elements.size();
    if (options.reduction != Reduction::ordered)
      total += elements.size() * size_of(format.gradient_dtype);
    total += bytes_of<float>(held);
    for (const StateSlot& slot : format.rule->slots()) total += held * size_of(slot.dtype);
  }
  return total;
}

}  // namespace lockstep
