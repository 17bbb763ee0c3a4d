#pragma once

#include <memory>
#include <vector>

#include "optim/guard/step_ledger.hpp"
#include "optim/store/storage.hpp"

namespace lockstep {

/// Sums each bucket of gradients over the ranks as soon as its tensors are complete, and measures
/// this rank's shard. Buckets go last to first on every rank, in whatever order they become
/// complete.
///
/// A step has one round, in which each rank has one term of the sum. With Reduction::ordered the
/// terms are micro-batches, and it has as many rounds as it takes to deal them out.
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
  bool has_begun() const { return round_ > 0 || unfinished_in_ != tensors_in_; }
  bool has_lent_gradients() const { return !lent_per_step_.empty(); }
  /// Throws UsageError if this rank has ended all of its micro-batches.
  void require_term() const;
  /// Throws UsageError if the gradient has been finished in this step.
  void require_unfinished(ParamId id) const;

  // If `at_once`, a bucket that these complete is sent off.
  void finish_use(ParamId id, bool at_once);
  void mark_missing(ParamId id, bool at_once);
  /// For each per-step gradient that has not been lent in this step.
  void mark_missing_grads();

  /// For Reduction::ordered. The compute stream may then write the next gradients.
  void end_round();
  /// Reduces what is left, and sums the ledger. The compute stream then waits for both.
  void complete();

 private:
  struct TensorProgress {
    bool given = true;
    int finished_uses = 0;
  };

  bool is_finished(ParamId id) const {
    return tensors_[id].finished_uses == layout_.tensors()[id].uses;
  }
  void release(ParamId id, bool at_once);
  /// What the compute stream's waits for the collectives count as.
  Work comm_work() const;
  void launch_next();
  void wait_for_compute_stream();
  void launch_rest();
  void join_comm_stream();
  void reset();

  const StepContext& context_;
  Stream& comm_stream_;
  const ParamLayout& layout_;
  const Storage& storage_;
  StepLedger& ledger_;
  Reduction reduction_;
  Index terms_;
  /// The compute stream has written all that the next collective reads.
  std::unique_ptr<Event> written_;
  /// The sums and the ledger are final.
  std::unique_ptr<Event> agreed_;

  std::vector<Index> order_;
  /// By bucket: how many tensors it holds part of, and how many of those are not finished.
  std::vector<Index> tensors_in_;
  std::vector<Index> unfinished_in_;
  std::vector<TensorProgress> tensors_;
  std::vector<bool> in_earlier_term_;
  std::vector<ParamId> lent_per_step_;
  Index unlaunched_ = 0;
  Index round_ = 0;
};

}  // namespace lockstep
