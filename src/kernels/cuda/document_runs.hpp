#pragma once

#include <vector>

#include "kernels/model_ops.hpp"

// A plan of cuDNN is for so many documents of up to some length, and its workspace grows with their
// number times the square of that. One plan for any packing would need terabytes. So packed
// documents go through a few plans, each no larger than that of the unpacked batch, a run of
// neighbours at a time.

namespace lockstep::cuda {

struct RunShape {
  Index documents;
  Index longest;
};

/// The longest comes first.
inline std::vector<RunShape> run_shapes(Index rows, Index seq_len) {
  constexpr Index kTile = 128;
  std::vector<RunShape> shapes{{rows / seq_len, seq_len}};
  while (shapes.back().longest >= 2 * kTile) {
    const Index longest = round_up(shapes.back().longest / 4, kTile);
    shapes.push_back({rows / longest, longest});
  }
  return shapes;
}

/// Calls visit(the number of a shape, some documents that fit it) until all have been visited.
template <class Visit>
void for_each_run(const Documents& documents, const std::vector<RunShape>& shapes,
                  const Visit& visit) {
  const std::int32_t* starts = documents.host_starts;
  for (Range run; run.end < documents.count;) {
    run.begin = run.end;
    std::size_t best = 0;
    for (std::size_t shape = 0; shape < shapes.size(); ++shape) {
      Index end = run.begin;
      while (end < documents.count && end - run.begin < shapes[shape].documents &&
             starts[end + 1] - starts[end] <= shapes[shape].longest) {
        ++end;
      }
      if (end < run.end) continue;
      run.end = end;
      best = shape;
    }
    visit(best, run);
  }
}

}  // namespace lockstep::cuda
