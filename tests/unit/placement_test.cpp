#include "comm/placement.hpp"

#include <gmock/gmock.h>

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

}  // namespace
}  // namespace lockstep::test
