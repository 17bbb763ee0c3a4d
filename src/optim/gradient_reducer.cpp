#include "optim/gradient_reducer.hpp"

#include <algorithm>

#include "core/error.hpp"

namespace lockstep {

GradientReducer::GradientReducer(const Storage& storage, Stream& comm_stream, StepLedger& ledger,
                                 const Options& options)
    : context_(storage.context()),
      comm_stream_(comm_stream),
      layout_(storage.context().layout),
      storage_(storage),
      ledger_(ledger),
      reduction_(options.reduction),
      terms_(reduction_ == Reduction::ordered ? options.micro_batches : layout_.ranks()),
      written_(context_.device.create_event()),
      agreed_(context_.device.create_event()),
      order_(layout_.trained_buckets()),
      tensors_in_(layout_.bucket_count()),
      tensors_(layout_.tensor_count()),
      in_earlier_term_(layout_.tensor_count()) {
  for (ParamId id = 0; id < layout_.tensor_count(); ++id) {
    const Range buckets = layout_.buckets_of(id);
    for (Index bucket = buckets.begin; bucket < buckets.end; ++bucket) ++tensors_in_[bucket];
    if (layout_.tensors()[id].format.gradients == Owner::caller_per_step)
      lent_per_step_.push_back(id);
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

void GradientReducer::mark_missing(ParamId id, bool at_once) {
  require_term();
  require_unfinished(id);
  tensors_[id] = {.given = false, .finished_uses = layout_.tensors()[id].uses};
  // Another rank may have a gradient, to which the last step's must not be added.
  if (const auto& store = storage_.of_tensor(id).gradients) store->mark_missing(id);
  release(id, at_once);
}

void GradientReducer::mark_missing_grads() {
  for (const ParamId id : lent_per_step_) {
    if (!is_finished(id)) mark_missing(id, false);
  }
}

void GradientReducer::release(ParamId id, bool at_once) {
  const Range buckets = layout_.buckets_of(id);
  for (Index bucket = buckets.begin; bucket < buckets.end; ++bucket) --unfinished_in_[bucket];
  while (at_once && unlaunched_ > 0 && unfinished_in_[order_[unlaunched_ - 1]] == 0) launch_next();
}

Work GradientReducer::comm_work() const {
  return layout_.ranks() > 1 ? Work::communication : Work::norm;
}

void GradientReducer::wait_for_compute_stream() {
  // Otherwise a collective would send gradients, or a ledger, that kernels have yet to write.
  context_.stream.record(*written_);
  comm_stream_.wait(*written_);
}

void GradientReducer::launch_next() {
  const Phase phase(context_.device, comm_work());
  const Index bucket = order_[--unlaunched_];
  const Round round{terms_in_round(), round_ == 0, (round_ + 1) * layout_.ranks() >= terms_};
  wait_for_compute_stream();
  storage_.of_bucket(bucket).reduction->reduce(bucket, round, ledger_.block_stats(), comm_stream_);
}

void GradientReducer::launch_rest() {
  while (unlaunched_ > 0) launch_next();
}

void GradientReducer::join_comm_stream() {
  const Phase phase(context_.device, comm_work());
  // Otherwise the guard would read a ledger that is not yet summed, and the next backward would
  // overwrite gradients that are still being sent.
  comm_stream_.record(*agreed_);
  context_.stream.wait(*agreed_);
  for (const SegmentStores& stores : storage_.segments()) {
    if (stores.gradients) stores.gradients->clear_missing();
  }
}

void GradientReducer::end_round() {
  launch_rest();
  join_comm_stream();
  for (ParamId id = 0; id < layout_.tensor_count(); ++id) in_earlier_term_[id] = has_gradient(id);
  ++round_;
  reset();
}

void GradientReducer::complete() {
  const Phase phase(context_.device, comm_work());
  if (reduction_ != Reduction::ordered) launch_rest();
  for (ParamId id = 0; id < layout_.tensor_count(); ++id) {
    if (!has_gradient(id)) ledger_.note_no_gradient(id);
    in_earlier_term_[id] = false;
  }
  wait_for_compute_stream();
  context_.communicator.all_reduce(ledger_.view(), comm_stream_);
  join_comm_stream();
  round_ = 0;
  reset();
}

}  // namespace lockstep
