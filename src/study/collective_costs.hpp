#pragma once

#include "study/prediction.hpp"

namespace lockstep {

/// Ranks that are `stride` apart in the job.
struct RankSet {
  int count;
  int stride = 1;
};

// Seconds for one collective in which each rank sends so many bytes.

/// Or an all-gather.
double reduce_scatter_seconds(double sent_bytes, RankSet ranks, const Machine& machine);
double all_reduce_seconds(double sent_bytes, RankSet ranks, const Machine& machine);

}  // namespace lockstep
