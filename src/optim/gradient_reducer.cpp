#include "optim/gradient_reducer.hpp"

#include <algorithm>

#include "core/error.hpp"

namespace lockstep {

GradientReducer::GradientReducer(const StepContext& context, Stream& traffic,
                                 const ParamLayout& layout, TensorStore& store, StepLedger& ledger,
                                 const Options& options)
    : context_(context),
      traffic_(traffic),
      layout_(layout),
      store_(store),
      ledger_(ledger),
      sharded_(options.sharded),
      reduction_(options.reduction),
      written_(context.device.create_event()),
      agreed_(context.device.create_event()),
      order_(layout.trained_buckets()),
      tensors_in_(layout.bucket_count()),
      tensors_(layout.tensor_count()) {
  for (ParamId id = 0; id < layout.tensor_count(); ++id) {
    const Range buckets = layout.buckets_of(id);
    for (Index bucket = buckets.begin; bucket < buckets.end; ++bucket) ++tensors_in_[bucket];
  }
  reset();
}

void GradientReducer::reset() {
  std::ranges::fill(tensors_, TensorProgress{});
  unfinished_in_ = tensors_in_;
  unlaunched_ = std::ssize(order_);
}

void GradientReducer::require_unfinished(ParamId id) const {
  const TensorPlan& tensor = layout_.tensors()[id];
  require<UsageError>(tensors_[id].given, "{} has been said to have no gradient in this step",
                      tensor.name);
  require<UsageError>(!is_finished(id),
                      "the gradient of {} is used more than the {} time(s) declared; a tied weight "
                      "must declare each use, and only the last micro-batch may finish it",
                      tensor.name, tensor.uses);
}

void GradientReducer::finish_use(ParamId id, bool at_once) {
  require_unfinished(id);
  ++tensors_[id].finished_uses;
  if (is_finished(id)) release(id, at_once);
}

void GradientReducer::withdraw(ParamId id, bool at_once) {
  require_unfinished(id);
  tensors_[id] = {.given = false, .finished_uses = layout_.tensors()[id].uses};
  // Another rank may have a gradient, to which the last step's must not be added.
  store_.hide_gradient(id);
  ledger_.note_no_gradient(id);
  release(id, at_once);
}

void GradientReducer::release(ParamId id, bool at_once) {
  const Range buckets = layout_.buckets_of(id);
  for (Index bucket = buckets.begin; bucket < buckets.end; ++bucket) --unfinished_in_[bucket];
  while (at_once && unlaunched_ > 0 && unfinished_in_[order_[unlaunched_ - 1]] == 0) launch_next();
}

void GradientReducer::launch_next() {
  const Index bucket = order_[--unlaunched_];
  const Range whole = layout_.bucket(bucket);
  context_.stream.record(*written_);
  traffic_.wait(*written_);
  if (!layout_.format_at(whole.begin).callers_gradients) {
    sum(store_.flat(Role::gradients, whole));
  } else if (layout_.ranks() > 1) {
    return sum_callers_gradients(bucket);
  }
  analyse(bucket, store_.array(Role::gradients, whole));
}

void GradientReducer::analyse(Index bucket, const BlockArray& sums) {
  // At once, while the sums are still in the cache.
  const Range shard = layout_.shard(bucket, context_.world.rank());
  context_.ops.analyse(
      {store_.blocks(shard), sums, ledger_.block_stats() + layout_.blocks_in(shard).begin},
      traffic_);
}

void GradientReducer::sum(TensorView data) {
  if (sharded_ && reduction_ == Reduction::scatter) {
    context_.communicator.reduce_scatter(data, traffic_);
  } else {
    context_.communicator.all_reduce(data, traffic_);
  }
}

void GradientReducer::sum_callers_gradients(Index bucket) {
  const Range whole = layout_.bucket(bucket);
  const Range held = store_.held(bucket);
  const TensorView staging = store_.staging(DType::fp32, whole);
  const BlockArray staged = block_array(staging, whole.begin);
  const BlockArray gradients = store_.array(Role::gradients, whole);
  context_.ops.copy_blocks({store_.blocks(whole), gradients, staged}, traffic_);
  sum(staging);
  analyse(bucket, staged);
  context_.ops.copy_blocks({store_.blocks(held), staged, store_.array(Role::sums, held), true},
                           traffic_);
  if (reduction_ == Reduction::allreduce) {
    context_.ops.copy_blocks(
        {store_.blocks(whole), staged, store_.callers_gradients(gradients.dtype), true}, traffic_);
  }
}

void GradientReducer::complete() {
  while (unlaunched_ > 0) launch_next();
  context_.stream.record(*written_);
  traffic_.wait(*written_);
  context_.communicator.all_reduce(ledger_.view(), traffic_);
  traffic_.record(*agreed_);
  context_.stream.wait(*agreed_);
  store_.show_all_gradients();
  reset();
}

}  // namespace lockstep
