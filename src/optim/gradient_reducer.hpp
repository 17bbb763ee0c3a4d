#pragma once

#include <memory>
#include <vector>

#include "optim/options.hpp"
#include "optim/param_layout.hpp"
#include "optim/step_ledger.hpp"

namespace lockstep {

/// Owns the gradients, and sums each bucket over the ranks as soon as its tensors are complete.
/// Buckets go last to first on every rank, in whatever order they become complete.
class GradientReducer {
 public:
  /// `traffic` is the stream of the collectives, and `blocks` the layout's table on the device.
  GradientReducer(const StepContext& context, Stream& traffic, const ParamLayout& layout,
                  const Block* blocks, StepLedger& ledger, const StepOptions& options);

  /// The flat array. After a step, it holds the sum wherever this rank was given it.
  TensorView gradients() const { return gradients_.view(dtype_); }
  bool is_written(ParamId id) const { return tensors_[id].written; }

  /// Starts a micro-batch. If `reduce_early`, it is the last, and what it finishes is sent off.
  void begin_pass(bool reduce_early);
  GradientSlot slot(ParamId id);
  void finish_use(ParamId id);

  /// Reduces what is left, and sums the ledger. The computing stream then waits for both.
  void complete();

 private:
  struct TensorProgress {
    bool written = false;
    bool sealed = false;
    int finished_uses = 0;
  };

  void require_unfinished(ParamId id) const;
  void seal(ParamId id);
  void launch(Index bucket);
  void reset();

  StepContext context_;
  Stream& traffic_;
  const ParamLayout& layout_;
  const Block* blocks_;
  StepLedger& ledger_;
  DType dtype_;
  bool whole_sum_;
  Buffer gradients_;
  /// The computing stream has written all that the next collective reads.
  std::unique_ptr<Event> written_;
  /// The sums and the ledger are final.
  std::unique_ptr<Event> agreed_;

  std::vector<TensorProgress> tensors_;
  /// By bucket.
  std::vector<Index> unsealed_tensors_;
  Index unlaunched_buckets_ = 0;
  bool reduce_early_ = false;
};

}  // namespace lockstep
