#include "runtime/placement.hpp"

#include <gmock/gmock.h>

#include "runtime/gpu_placement.hpp"

namespace lockstep::test {
namespace {

using testing::HasSubstr;

ThreadPlan plan(const std::vector<CoreSet>& bound, int requested = 0,
                std::optional<int> quota = {}) {
  return plan_threads({.bound = bound, .permitted = 0xff, .quota = quota}, 0, requested);
}

TEST(Placement, R11RanksBoundToOneCoreEachGetOneThreadAndTheCure) {
  EXPECT_EQ(plan({0x1, 0x2}).threads, 1);
  EXPECT_THAT(plan({0x1, 0x2}).warning, HasSubstr("2 of this host's 8 cores"));
  EXPECT_THAT(plan({0x1}).warning, HasSubstr("--bind-to none"));
}

TEST(Placement, RanksShareTheCoresThatTheyHaveInCommon) {
  EXPECT_EQ(plan({0xff}).threads, 8);
  EXPECT_EQ(plan({0xff, 0xff, 0xff}).threads, 2);
  EXPECT_EQ(plan({0x0f, 0xf0, 0x0f, 0xf0}).threads, 2);
  EXPECT_EQ(plan(std::vector<CoreSet>(12, 0xff)).threads, 1);
  EXPECT_EQ(plan({0x0f, 0xf0}).warning, "");
}

TEST(Placement, AContainersQuotaCapsTheThreads) {
  EXPECT_EQ(plan({0xff, 0xff}, 0, 4).threads, 2);
  EXPECT_EQ(plan({0x1, 0x2}, 0, 2).warning, "");
}

TEST(Placement, ARequestIsObeyedAndWarnedOfOnlyIfBindingDefeatsIt) {
  EXPECT_EQ(plan({0x1}, 4).threads, 4);
  EXPECT_THAT(plan({0x1}, 4).warning, HasSubstr("4 threads are bound to 1"));
  EXPECT_EQ(plan({0x1}, 1).warning, "");
}

void expect_gpus(const std::vector<VisibleGpus>& ranks, const std::vector<int>& ordinals) {
  EXPECT_EQ(plan_gpus(ranks).ordinals, ordinals);
  EXPECT_EQ(plan_gpus(ranks).sharing, "");
}

TEST(Placement, R10EachRankGetsAGpuOfItsOwnHoweverTheyWereDealt) {
  const VisibleGpus here{"a", "b", "c"};
  const VisibleGpus there{"x", "y"};
  expect_gpus({here, here, here}, {0, 1, 2});
  expect_gpus({{"a"}, {"b"}, {"c"}}, {0, 0, 0});
  expect_gpus({here, there, here, there}, {0, 0, 1, 1});
  expect_gpus({{"a", "b"}, {"b", "a"}}, {0, 0});
  expect_gpus({here, {"a"}, {"a", "b"}}, {2, 0, 1});
}

TEST(Placement, R10MoreRanksThanGpusAreNamedAndSpreadEvenly) {
  const GpuPlan plan = plan_gpus(std::vector<VisibleGpus>(4, {"a", "b"}));
  EXPECT_THAT(plan.ordinals, testing::ElementsAre(0, 1, 0, 1));
  EXPECT_EQ(plan.sharing, "rank 2 sees 2 GPU(s), and would share one with rank 0");
}

}  // namespace
}  // namespace lockstep::test
