#pragma once

#include <memory>
#include <vector>

#include "optim/step_ledger.hpp"
#include "optim/tensor_store.hpp"

namespace lockstep {

/// Sums each bucket of gradients over the ranks as soon as its tensors are complete, and measures
/// this rank's shard. Buckets go last to first on every rank, in whatever order they become
/// complete.
class GradientReducer {
 public:
  /// `traffic` is the stream of the collectives.
  GradientReducer(const StepContext& context, Stream& traffic, const ParamLayout& layout,
                  TensorStore& store, StepLedger& ledger, const Options& options);

  bool has_gradient(ParamId id) const { return tensors_[id].given; }
  /// Whether any gradient has been finished in this step, so that collectives may be under way.
  bool has_begun() const { return unfinished_in_ != tensors_in_; }
  /// Throws UsageError if the gradient has been finished in this step.
  void require_unfinished(ParamId id) const;

  // If `at_once`, a bucket that these complete is sent off.
  void finish_use(ParamId id, bool at_once);
  void withdraw(ParamId id, bool at_once);

  /// Reduces what is left, and sums the ledger. The computing stream then waits for both.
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
  void launch_next();
  void sum(TensorView data);
  void analyse(Index bucket, const BlockArray& sums);
  void sum_callers_gradients(Index bucket);
  void reset();

  StepContext context_;
  Stream& traffic_;
  const ParamLayout& layout_;
  TensorStore& store_;
  StepLedger& ledger_;
  bool sharded_;
  Reduction reduction_;
  /// The computing stream has written all that the next collective reads.
  std::unique_ptr<Event> written_;
  /// The sums and the ledger are final.
  std::unique_ptr<Event> agreed_;

  std::vector<Index> order_;
  /// By bucket: how many tensors it holds part of, and how many of those are not finished.
  std::vector<Index> tensors_in_;
  std::vector<Index> unfinished_in_;
  std::vector<TensorProgress> tensors_;
  Index unlaunched_ = 0;
};

}  // namespace lockstep
