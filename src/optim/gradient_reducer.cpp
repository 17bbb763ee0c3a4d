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
      terms_(reduction_ == Reduction::ordered ? options.micro_batches : layout.ranks()),
      written_(context.device.create_event()),
      agreed_(context.device.create_event()),
      order_(layout.trained_buckets()),
      tensors_in_(layout.bucket_count()),
      tensors_(layout.tensor_count()),
      in_earlier_term_(layout.tensor_count()) {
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

Index GradientReducer::terms_in_round() const {
  return piece_of({0, terms_}, layout_.ranks(), round_).size();
}

void GradientReducer::require_term() const {
  require<UsageError>(has_term(), "rank {} has no more of the step's {} `micro_batches`",
                      context_.world.rank(), terms_);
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
  require_term();
  require_unfinished(id);
  ++tensors_[id].finished_uses;
  if (is_finished(id)) release(id, at_once);
}

void GradientReducer::withdraw(ParamId id, bool at_once) {
  require_term();
  require_unfinished(id);
  tensors_[id] = {.given = false, .finished_uses = layout_.tensors()[id].uses};
  // Another rank may have a gradient, to which the last step's must not be added.
  store_.hide_gradient(id);
  release(id, at_once);
}

void GradientReducer::withdraw_unlent() {
  if (!store_.has_lent_gradients()) return;
  for (ParamId id = 0; id < layout_.tensor_count(); ++id) {
    if (layout_.tensors()[id].format.lent_gradients && !is_finished(id)) withdraw(id, false);
  }
}

void GradientReducer::release(ParamId id, bool at_once) {
  const Range buckets = layout_.buckets_of(id);
  for (Index bucket = buckets.begin; bucket < buckets.end; ++bucket) --unfinished_in_[bucket];
  while (at_once && unlaunched_ > 0 && unfinished_in_[order_[unlaunched_ - 1]] == 0) launch_next();
}

Work GradientReducer::traffic_work() const {
  return layout_.ranks() > 1 ? Work::communication : Work::norm;
}

void GradientReducer::launch_next() {
  const Phase phase(context_.device, traffic_work());
  const Index bucket = order_[--unlaunched_];
  const Range whole = layout_.bucket(bucket);
  context_.stream.record(*written_);
  traffic_.wait(*written_);
  if (reduction_ == Reduction::ordered) return add_in_order(bucket);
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

TensorView GradientReducer::stage(DType dtype, Range bucket) {
  const TensorView staging = store_.staging(dtype, bucket);
  context_.ops.copy_blocks({store_.blocks(bucket), store_.array(Role::gradients, bucket),
                            block_array(staging, bucket.begin)},
                           traffic_);
  return staging;
}

void GradientReducer::sum_callers_gradients(Index bucket) {
  const Range whole = layout_.bucket(bucket);
  const Range held = store_.held(bucket);
  const DType dtype = layout_.format_at(whole.begin).gradient_dtype;
  const TensorView staging = stage(DType::fp32, whole);
  const BlockArray staged = block_array(staging, whole.begin);
  sum(staging);
  analyse(bucket, staged);
  context_.ops.copy_blocks({store_.blocks(held), staged, store_.array(Role::sums, held), true},
                           traffic_);
  if (reduction_ == Reduction::allreduce) {
    context_.ops.copy_blocks({store_.blocks(whole), staged, store_.callers_gradients(dtype), true},
                             traffic_);
  }
}

void GradientReducer::add_in_order(Index bucket) {
  const Range whole = layout_.bucket(bucket);
  const Range shard = layout_.shard(bucket, context_.world.rank());
  const Format& format = layout_.format_at(whole.begin);
  const TensorView own = format.callers_gradients ? stage(format.gradient_dtype, whole)
                                                  : store_.flat(Role::gradients, whole);
  // The transport only moves bytes. What ranks without a term send is never read.
  const TensorView terms = store_.terms(own.dtype, whole);
  context_.communicator.all_to_all(own, terms, traffic_);
  context_.ops.accumulate({.terms = {terms.data, terms.dtype, terms_in_round(), shard.size()},
                           .sum = store_.flat(Role::sums, shard),
                           .is_first = round_ == 0},
                          traffic_);
  if (round_ + 1 < ceil_div(terms_, layout_.ranks())) return;
  analyse(bucket, store_.array(Role::sums, shard));
  if (!sharded_) context_.communicator.all_gather(store_.flat(Role::sums, whole), traffic_);
}

void GradientReducer::launch_rest() {
  while (unlaunched_ > 0) launch_next();
}

void GradientReducer::join_traffic() {
  const Phase phase(context_.device, traffic_work());
  traffic_.record(*agreed_);
  context_.stream.wait(*agreed_);
  store_.show_all_gradients();
}

void GradientReducer::end_round() {
  launch_rest();
  join_traffic();
  for (ParamId id = 0; id < layout_.tensor_count(); ++id) in_earlier_term_[id] = has_gradient(id);
  ++round_;
  reset();
}

void GradientReducer::complete() {
  const Phase phase(context_.device, traffic_work());
  if (reduction_ != Reduction::ordered) launch_rest();
  for (ParamId id = 0; id < layout_.tensor_count(); ++id) {
    if (!has_gradient(id)) ledger_.note_no_gradient(id);
    in_earlier_term_[id] = false;
  }
  context_.stream.record(*written_);
  traffic_.wait(*written_);
  context_.communicator.all_reduce(ledger_.view(), traffic_);
  join_traffic();
  round_ = 0;
  reset();
}

}  // namespace lockstep
