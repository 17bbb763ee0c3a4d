// What the ranks of a step share beside their gradients.

#include <algorithm>

#include "api/support.hpp"

namespace lockstep::test {
namespace {

/// Each gradient is made from the weights, so a stale or early weight would show.
std::vector<Values> weights_after_steps(DType dtype, bool share_weights) {
  constexpr Index kSize = 7 * kBlockSize + 3;
  const Flat flat{{kSize}, dtype};
  ShardedAdamW optimizer(shared_world(), {{"w", flat, flat}},
                         {.adamw = {.lr = 0.1},
                          .bucket_size = 1,
                          .defer_gather = true,
                          .check_every = 3,
                          .share_weights = share_weights});
  if (rank() == 0) fill(optimizer.weight(0), random_values(kSize, 1, dtype));
  optimizer.broadcast_weights();
  std::vector<Values> seen;
  for (int step = 0; step < 5; ++step) {
    if (step % ranks() == rank()) delay(internals_of(context()).stream());
    Values gradient = seen.emplace_back(values_in(optimizer.weight(0)));
    std::ranges::reverse(gradient);
    fill(optimizer.gradient(0), gradient);
    optimizer.finish_gradient(0);
    optimizer.step();
  }
  return seen;
}

TEST(Sharing, OneCopyOfTheWeightsChangesNoBit) {
  for (const DType dtype : {DType::fp32, DType::bf16})
    EXPECT_TRUE(weights_after_steps(dtype, true) == weights_after_steps(dtype, false));
}

TEST(Sharing, AllRanksOfAHostSeeWhatRankZeroWrites) {
  ShardedAdamW optimizer(shared_world(), {{"w", Flat{{2}}, Flat{{2}}}}, {.share_weights = true});
  if (rank() == 0) fill(optimizer.weight(0), {3, 4});
  context().synchronize();
  runtime().world().barrier();
  EXPECT_EQ(optimizer.diagnostics().shares_weights,
            optimizer.diagnostics().transport == "shared memory");
  const bool sees_it = rank() == 0 || optimizer.diagnostics().transport == "shared memory";
  EXPECT_EQ(values_in(optimizer.weight(0)), (sees_it ? Values{3, 4} : Values{0, 0}));
}

TEST(Sharing, EveryReportNamesTheSlowestRank) {
  ShardedAdamW optimizer(shared_world(), {{"w", Flat{{2}}, Flat{{2}}}});
  optimizer.broadcast_weights();
  for (int slow = 0; slow < ranks(); ++slow) {
    const StepReport report = optimizer.step({.busy_seconds = rank() == slow ? 2.5 : 1});
    EXPECT_FALSE(report.skipped());
    EXPECT_EQ(report.slowest_rank(), slow);
    EXPECT_EQ(report.slowest_seconds(), 2.5);
  }
}

}  // namespace
}  // namespace lockstep::test
