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
    : counters(subject.state.counters().download(context.stream).front()),
      update_counts(subject.state.update_counts().download(context.stream)),
      requests(context.world.all_gather(request_of(context, subject, step))),
      memory_(context.world.run_and_sync_errors(
          [&] { return allocate_host_memory(bytes(subject.layout, subject.options.sharded)); })) {
  const StreamGuard guard(context.stream);
  auto* next = memory_.as<std::byte>();
  const auto copy_of = [&](Role role, const Piece& piece) {
    TensorView view = subject.store.view(role, piece.tensor, piece.elements);
    if (!view.is_given()) return view;
    context.stream.copy(next, view.data, view.bytes());
    view.data = std::exchange(next, next + view.bytes());
    return view;
  };

  std::string flags;
  for (ParamId id = 0; id < subject.layout.tensor_count(); ++id) {
    const bool frozen = subject.layout.tensors()[id].format.frozen;
    flags.push_back(!frozen && subject.reducer.has_gradient(id) ? 'y' : 'n');
    if (frozen) continue;
    for (const Piece& piece : subject.layout.pieces_of(id, ReferenceCourier::kLongestPiece)) {
      Part& part = parts.emplace_back(Part{piece});
      if (!subject.layout.tensors()[id].format.ordered)
        part.gradient = copy_of(Role::gradients, piece);
      if (!subject.store.holds(context.world.rank(), piece)) continue;
      part.master = copy_of(Role::master, piece);
      part.m = copy_of(Role::m, piece);
      part.v = copy_of(Role::v, piece);
      part.v_max = copy_of(Role::v_max, piece);
    }
  }
  context.stream.synchronize();
  has_gradient = context.world.all_gather(flags);
}

Index StepSnapshot::bytes(const ParamLayout& layout, bool sharded) {
  Index total = 0;
  for (const auto& [format, elements, buckets] : layout.segments()) {
    if (format.frozen) continue;
    const Index held = sharded ? elements.size() / layout.ranks() : elements.size();
    total += (format.ordered ? 0 : elements.size() * size_of(format.gradient_dtype)) +
             bytes_of<float>((format.amsgrad ? 4 : 3) * held);
  }
  return total;
}

}  // namespace lockstep
