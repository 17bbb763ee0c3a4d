#include "optim/gradient_reducer.hpp"

#include <algorithm>
#include <utility>

#include "core/error.hpp"
#include "optim/option_checks.hpp"

namespace lockstep {

GradientReducer::GradientReducer(const Storage& storage, Stream& comm_stream, StepLedger& ledger,
                                 const Options& options)
    : context_(storage.context()),
      comm_stream_(comm_stream),
      layout_(storage.context().layout),
      storage_(storage),
      ledger_(ledger),
      terms_(term_count(options, context_.world.size())),
      written_(context_.device.create_event()),
      agreed_(context_.device.create_event()),
      marked_reduced_(context_.device.create_event()),
      tensors_in_(layout_.bucket_count()),
      tensors_(layout_.tensor_count()),
      in_earlier_term_(layout_.tensor_count()) {
  for (ParamId id = 0; id < layout_.tensor_count(); ++id) {
    const Range buckets = layout_.buckets_of(id);
    for (Index bucket = buckets.begin; bucket < buckets.end; ++bucket) ++tensors_in_[bucket];
    if (layout_.tensors()[id].format.gradients == Owner::caller_per_step)
      lent_per_step_.push_back(id);
  }
  if (options.noise_scale) meter_.emplace(storage, ledger, options.tallies);
  launched_.reserve(layout_.bucket_count());
  reset();
}

void GradientReducer::reset() {
  launched_.clear();
  reclaimed_ = marked_ = 0;
  std::ranges::fill(tensors_, TensorProgress{});
  unfinished_in_ = tensors_in_;
}

Index GradientReducer::terms_in_round() const {
  if (is_auditing()) return context_.world.size();
  return piece_of({0, terms_}, context_.world.size(), round_).size();
}

void GradientReducer::require_term() const {
  require<UsageError>(has_term(), "rank {} has no more of the step's {} `micro_batches`",
                      context_.world.rank(), terms_);
}

void GradientReducer::require_unfinished(ParamId id) const {
  const TensorPlan& tensor = layout_.tensors()[id];
  require<UsageError>(
      tensors_[id].given, "{} has been said to have no gradient in this step{}", tensor.name,
      is_pooled(id) ? ", or its unit was passed over: write the last unit's first, and call "
                      "end_inference() after a forward pass with no backward"
                    : "");
  require<UsageError>(!is_finished(id),
                      "the gradient of {} is used more than the {} time(s) declared; a tied weight "
                      "must declare each use, and only the last micro-batch may finish it",
                      tensor.name, tensor.uses);
}

void GradientReducer::finish_use(ParamId id) {
  require_term();
  require_unfinished(id);
  require<UsageError>(!is_pooled(id) || tensors_[id].is_asked_for,
                      "under `zero` 2 and 3, gradient() must be called for {} in each micro-batch, "
                      "before it is written",
                      layout_.tensors()[id].name);
  ++tensors_[id].finished_uses;
  if (is_finished(id)) release(id);
}

void GradientReducer::mark_missing(ParamId id) {
  require_term();
  require_unfinished(id);
  tensors_[id] = {.given = false, .finished_uses = layout_.tensors()[id].uses};
  release(id);
}

void GradientReducer::mark_missing_grads() {
  for (const ParamId id : lent_per_step_) {
    if (has_term() && !is_finished(id)) mark_missing(id);
  }
}

void GradientReducer::release(ParamId id) {
  const Range buckets = layout_.buckets_of(id);
  for (Index bucket = buckets.begin; bucket < buckets.end; ++bucket) --unfinished_in_[bucket];
}

void GradientReducer::require_idle(Index bucket) const {
  for (const ParamId id : layout_.tensors_in(layout_.bucket(bucket))) {
    require<UsageError>(!tensors_[id].is_asked_for || is_finished(id),
                        "the gradient of {} must be finished before backward goes so many units "
                        "further; or raise `pooled_units`",
                        layout_.tensors()[id].name);
  }
}

Work GradientReducer::comm_work() const {
  return context_.world.size() > 1 ? Work::communication : Work::norm;
}

void GradientReducer::wait_for_compute_stream() {
  // Otherwise a collective would send gradients, or a ledger, that kernels have yet to write.
  context_.stream.record(*written_);
  comm_stream_.wait(*written_);
}

void GradientReducer::launch(Index bucket) {
  const Phase phase(context_.device, comm_work());
  const SegmentStores& stores = storage_.of_bucket(bucket);
  stores.gradients->claim(bucket);
  for (const ParamId id : layout_.tensors_in(layout_.bucket(bucket))) {
    TensorProgress& progress = tensors_[id];
    if (has_term() && is_pooled(id) && !progress.is_asked_for && !is_finished(id)) mark_missing(id);
    // Another rank may have a gradient, to which a stale one must not be added.
    if (!is_in_term(id) && !std::exchange(progress.is_cleared, true))
      stores.gradients->mark_missing(id);
  }
  if (is_auditing()) {
    audit_->add(bucket);
    return stores.gradients->release(bucket, context_.stream);
  }
  before_launch(bucket);
  if (meter_ && has_term()) {
    const Phase measuring(context_.device, Work::norm);
    meter_->measure(bucket);
  }
  const Round round{terms_in_round(), round_ == 0, (round_ + 1) * context_.world.size() >= terms_};
  wait_for_compute_stream();
  stores.reduction->reduce(bucket, round, ledger_.stats_of(bucket), comm_stream_);
  stores.gradients->release(bucket, comm_stream_);
  launched_.push_back(bucket);
}

std::vector<ParamId> GradientReducer::reclaim() {
  std::vector<ParamId> ids;
  if (marked_ == std::ssize(launched_)) return ids;
  // Waiting only for the reductions before the latest keeps the network busy during backward.
  const Phase phase(context_.device, comm_work());
  if (reclaimed_ < marked_) context_.stream.wait(*marked_reduced_);
  for (; reclaimed_ < marked_; ++reclaimed_) {
    for (const ParamId id : layout_.tensors_in(layout_.bucket(launched_[reclaimed_]))) {
      const bool is_lent = layout_.tensors()[id].format.gradients == Owner::caller_per_step;
      if (++tensors_[id].reclaimed_buckets == layout_.buckets_of(id).size() && is_lent &&
          is_in_term(id))
        ids.push_back(id);
    }
  }
  marked_ = std::ssize(launched_);
  comm_stream_.record(*marked_reduced_);
  return ids;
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

void GradientReducer::end_term() {
  if (meter_ && has_term()) meter_->end_batch();
}

void GradientReducer::end_round() {
  end_term();
  join_comm_stream();
  for (ParamId id = 0; id < layout_.tensor_count(); ++id) in_earlier_term_[id] = has_gradient(id);
  ++round_;
  reset();
}

void GradientReducer::end_audit() {
  join_comm_stream();
  audit_ = nullptr;
  reset();
}

void GradientReducer::complete() {
  const Phase phase(context_.device, comm_work());
  for (ParamId id = 0; id < layout_.tensor_count(); ++id) {
    if (!has_gradient(id)) ledger_.note_no_gradient(id);
    in_earlier_term_[id] = false;
  }
  end_term();
  wait_for_compute_stream();
  ledger_.sum_over_ranks(comm_stream_);
  join_comm_stream();
  round_ = 0;
  reset();
}

}  // namespace lockstep
