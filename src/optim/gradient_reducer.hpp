#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "optim/guard/small_batch_meter.hpp"
#include "optim/guard/step_ledger.hpp"
#include "optim/store/storage.hpp"
#include "optim/verify/gradient_audit.hpp"

namespace lockstep {

/// Knows which gradients are complete, and sums a bucket of them over the ranks when it is told to.
///
/// A step has one round, in which each rank has one term of the sum. With has_rounds() the terms
/// are micro-batches, and it has as many rounds as it takes to deal them out.
class GradientReducer {
 public:
  GradientReducer(const Storage& storage, Stream& comm_stream, StepLedger& ledger,
                  const Options& options);

  /// Of a step, over all ranks.
  Index terms() const { return terms_; }
  /// How many ranks, counted from 0, have one in this round.
  Index terms_in_round() const;
  bool has_term() const { return context_.world.rank() < terms_in_round(); }
  bool is_in_term(ParamId id) const { return has_term() && tensors_[id].given; }
  /// In any of this rank's terms so far.
  bool has_gradient(ParamId id) const { return in_earlier_term_[id] || is_in_term(id); }
  /// Whether any gradient has been finished in this step, so that collectives may be under way.
  bool has_begun() const { return is_auditing() || round_ > 0 || unfinished_in_ != tensors_in_; }
  bool has_lent_gradients() const { return !lent_per_step_.empty(); }
  /// Throws UsageError if this rank has ended all of its micro-batches.
  void require_term() const;
  /// Throws UsageError if the gradient has been finished in this step.
  void require_unfinished(ParamId id) const;

  /// The caller is about to write a pooled gradient. One that it never asks for is missing.
  void note_written(ParamId id) { tensors_[id].is_asked_for = true; }
  bool is_asked_for(ParamId id) const { return tensors_[id].is_asked_for; }
  void finish_use(ParamId id);
  void mark_missing(ParamId id);
  /// For each per-step gradient that has not been lent in this step.
  void mark_missing_grads();

  bool is_complete(Index bucket) const { return unfinished_in_[bucket] == 0; }
  /// Throws UsageError if the caller has begun one of its gradients, and not finished it.
  void require_idle(Index bucket) const;
  /// With its gradients as they are.
  void launch(Index bucket);
  /// With has_rounds(), the per-step gradients that have been read, and not returned before.
  std::vector<ParamId> reclaim();
  /// Hears of each bucket just before it is reduced.
  std::function<void(Index bucket)> before_launch;

  /// Starts a round outside any step, in which all ranks have a term and buckets go to `audit`.
  void begin_audit(GradientAudit& audit) { audit_ = &audit; }
  bool is_auditing() const { return audit_ != nullptr; }
  void end_audit();

  // Each of these two follows the launch of all buckets, and makes the compute stream wait for
  // them.

  /// With has_rounds().
  void end_round();
  /// Also sums the ledger.
  void complete();

 private:
  struct TensorProgress {
    bool given = true;
    int finished_uses = 0;
    bool is_asked_for = false;
    /// A missing one has been made to count as zeros.
    bool is_cleared = false;
    Index reclaimed_buckets = 0;
  };

  bool is_finished(ParamId id) const {
    return tensors_[id].finished_uses == layout_.tensors()[id].uses;
  }
  bool is_pooled(ParamId id) const {
    return has_pooled_gradients(layout_.tensors()[id].format, storage_.context().stage);
  }
  void release(ParamId id);
  /// What the compute stream's waits for the collectives count as.
  Work comm_work() const;
  void wait_for_compute_stream();
  void join_comm_stream();
  void end_term();
  void reset();

  const StepContext& context_;
  Stream& comm_stream_;
  const ParamLayout& layout_;
  const Storage& storage_;
  StepLedger& ledger_;
  Index terms_;
  /// The compute stream has written all that the next collective reads.
  std::unique_ptr<Event> written_;
  /// The sums and the ledger are final.
  std::unique_ptr<Event> agreed_;
  /// The first `marked_` buckets of `launched_` have been reduced.
  std::unique_ptr<Event> marked_reduced_;

  /// By bucket: how many tensors it holds part of, and how many of those are not finished.
  std::vector<Index> tensors_in_;
  std::vector<Index> unfinished_in_;
  std::vector<TensorProgress> tensors_;
  std::vector<bool> in_earlier_term_;
  std::vector<ParamId> lent_per_step_;
  /// The buckets of this round so far, of which reclaim() has dealt with the first `reclaimed_`.
  std::vector<Index> launched_;
  Index reclaimed_ = 0;
  Index marked_ = 0;
  Index round_ = 0;
  GradientAudit* audit_ = nullptr;
  std::optional<SmallBatchMeter> meter_;
};

}  // namespace lockstep
