#pragma once

#include <memory>

#include "lockstep/options.hpp"
#include "optim/store/grad_store.hpp"

namespace lockstep {

/// One exchange of a step's gradients. With has_rounds(), there may be several.
struct Round {
  /// How many ranks, counted from 0, have a term in it.
  Index terms;
  bool is_first;
  bool is_last;
};

/// How a segment's gradients are summed over the ranks, and where the sums then lie.
class BucketReduction : public Interface {
 public:
  /// At least of the elements that this rank updates.
  virtual const ElementArray& sums() const = 0;
  /// After the last round, it measures the blocks of this rank's shard into `stats`.
  virtual void reduce(Index bucket, Round round, BlockStats* stats, Stream& stream) = 0;
};

/// Whether the sums need an fp32 array of their own, or else replace the gradients.
bool keeps_sums_apart(const Format& format, const Options& options, int ranks);

/// Collective.
std::unique_ptr<BucketReduction> make_bucket_reduction(const StoreContext& context,
                                                       const Segment& segment, GradStore& gradients,
                                                       const Options& options);

}  // namespace lockstep
