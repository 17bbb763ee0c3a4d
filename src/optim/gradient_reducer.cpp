#include "optim/gradient_reducer.hpp"

#include <algorithm>
#include <utility>

#include "core/error.hpp"

namespace lockstep {

GradientReducer::GradientReducer(const StepContext& context, Stream& traffic,
                                 const ParamLayout& layout, const Block* blocks, StepLedger& ledger,
                                 const StepOptions& options)
    : context_(context),
      traffic_(traffic),
      layout_(layout),
      blocks_(blocks),
      ledger_(ledger),
      dtype_(options.gradient_dtype),
      whole_sum_(options.every_rank_has_sum()),
      gradients_(context.communicator.allocate(layout.size() * size_of(dtype_))),
      written_(context.device.create_event()),
      agreed_(context.device.create_event()),
      tensors_(layout.tensor_count()),
      unsealed_tensors_(layout.bucket_count()) {
  context.stream.zero(gradients_.data(), gradients_.bytes());
  context.stream.synchronize();
  reset();
}

void GradientReducer::reset() {
  std::ranges::fill(tensors_, TensorProgress{});
  for (ParamId id = 0; id < layout_.tensor_count(); ++id) {
    const Range buckets = layout_.buckets_of(id);
    for (Index bucket = buckets.begin; bucket < buckets.end; ++bucket) ++unsealed_tensors_[bucket];
  }
  unlaunched_buckets_ = layout_.bucket_count();
  reduce_early_ = false;
}

void GradientReducer::begin_pass(bool reduce_early) {
  for (TensorProgress& tensor : tensors_) tensor.finished_uses = 0;
  reduce_early_ = reduce_early;
}

void GradientReducer::require_unfinished(ParamId id) const {
  const ParamSpec& spec = layout_.tensors()[id];
  require(
      tensors_[id].finished_uses < spec.uses,
      "the gradient of {} is used more than the {} time(s) declared; a tied weight must declare "
      "each use",
      spec.name, spec.uses);
}

GradientSlot GradientReducer::slot(ParamId id) {
  require_unfinished(id);
  void* data = gradients().address_of(layout_.elements_of(id).begin);
  return {layout_.tensors()[id].view(data, dtype_), std::exchange(tensors_[id].written, true)};
}

void GradientReducer::finish_use(ParamId id) {
  require_unfinished(id);
  if (++tensors_[id].finished_uses == layout_.tensors()[id].uses && reduce_early_) seal(id);
}

void GradientReducer::seal(ParamId id) {
  tensors_[id].sealed = true;
  if (!tensors_[id].written) {
    // Another rank may have a gradient, to which the last step's must not be added.
    const TensorView stale = gradients().elements(layout_.elements_of(id));
    context_.stream.zero(stale.data, stale.bytes());
    ledger_.note_no_gradient(id);
  }
  const Range buckets = layout_.buckets_of(id);
  for (Index bucket = buckets.begin; bucket < buckets.end; ++bucket) --unsealed_tensors_[bucket];
  while (unlaunched_buckets_ > 0 && unsealed_tensors_[unlaunched_buckets_ - 1] == 0) {
    launch(--unlaunched_buckets_);
  }
}

void GradientReducer::launch(Index bucket) {
  context_.stream.record(*written_);
  traffic_.wait(*written_);
  const TensorView data = gradients().elements(layout_.bucket(bucket));
  if (whole_sum_) {
    context_.communicator.all_reduce(data, traffic_);
  } else {
    context_.communicator.reduce_scatter(data, traffic_);
  }
  // At once, while the sum is still in the cache.
  const Range shard = layout_.shard(bucket, context_.world.rank());
  const Index first_block = shard.begin / kBlockSize;
  context_.ops.analyse({.blocks = blocks_ + first_block,
                        .block_count = shard.size() / kBlockSize,
                        .gradients = gradients().elements(shard),
                        .stats = ledger_.block_stats() + first_block},
                       traffic_);
}

void GradientReducer::complete() {
  for (ParamId id = layout_.tensor_count() - 1; id >= 0; --id) {
    if (!tensors_[id].sealed) seal(id);
  }
  context_.stream.record(*written_);
  traffic_.wait(*written_);
  context_.communicator.all_reduce(ledger_.view(), traffic_);
  traffic_.record(*agreed_);
  context_.stream.wait(*agreed_);
  reset();
}

}  // namespace lockstep
