#pragma once

#include <vector>

#include "kernels/backend.hpp"
#include "lockstep/options.hpp"
#include "optim/layout/param_layout.hpp"

namespace lockstep {

/// How many ranks a group has. Throws OptionError unless the groups come out even.
int shard_rank_count(const Options& options, int ranks);
/// It grows with a large group, whose shards would otherwise be too small to travel at full speed.
Index default_bucket_size(const WorkSizes& sizes, int shard_ranks);
/// As the options ask, for a job of so many ranks.
ParamLayout lay_out(std::vector<TensorPlan> tensors, const Options& options, int ranks,
                    const WorkSizes& sizes);

}  // namespace lockstep
