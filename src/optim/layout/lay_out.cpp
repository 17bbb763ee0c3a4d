#include "optim/layout/lay_out.hpp"

#include <algorithm>
#include <utility>

#include "core/error.hpp"
#include "optim/option_checks.hpp"

namespace lockstep {

int shard_rank_count(const Options& options, int ranks) {
  if (options.shard_ranks == 0) return ranks;
  require<OptionError>(ranks % options.shard_ranks == 0,
                       "`shard_ranks` must divide the {} rank(s), and is {}", ranks,
                       options.shard_ranks);
  return options.shard_ranks;
}

Index default_bucket_size(const WorkSizes& sizes, int shard_ranks) {
  // Past 1,024 ranks, staging a larger one would cost more memory than it saves time.
  return sizes.bucket_elements * std::clamp(shard_ranks, 16, 1024) / 16;
}

ParamLayout lay_out(std::vector<TensorPlan> tensors, const Options& options, int ranks,
                    const WorkSizes& sizes) {
  const int group = shard_rank_count(options, ranks);
  return {std::move(tensors),
          group,
          options.bucket_size.value_or(default_bucket_size(sizes, group)),
          {ranks / group, zero_stage(options) >= 2 ? options.pooled_units : 0,
           sizes.matrix_batch_elements, sizes.bucket_elements}};
}

}  // namespace lockstep
