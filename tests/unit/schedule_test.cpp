#include <gtest/gtest.h>

#include "kernels/step_decision.hpp"
#include "optim/verify/reference_math.hpp"

namespace lockstep::test {
namespace {

Schedule schedule_of(ScheduleKind kind) {
  return {.kind = kind, .warmup = 4, .steps = 104, .floor = 0.2};
}

TEST(Schedule, HasTheDocumentedValues) {
  using enum ScheduleKind;
  struct Point {
    ScheduleKind kind;
    std::uint64_t updates;
    double rate;
  };
  for (const Point point : std::vector<Point>{{constant, 0, 0.25},
                                              {constant, 3, 1},
                                              {constant, 500, 1},
                                              {cosine, 1, 0.5},
                                              {cosine, 4, 1},
                                              {cosine, 29, 0.6 + 0.2 * std::numbers::sqrt2},
                                              {cosine, 54, 0.6},
                                              {cosine, 104, 0.2},
                                              {cosine, 500, 0.2},
                                              {linear, 29, 0.8},
                                              {linear, 500, 0.2},
                                              {wsd, 84, 1},
                                              {wsd, 94, 0.6},
                                              {wsd, 104, 0.2}}) {
    SCOPED_TRACE(testing::Message() << static_cast<int>(point.kind) << " at " << point.updates);
    EXPECT_NEAR(rate_factor(schedule_of(point.kind), point.updates), point.rate, 1e-14);
    EXPECT_NEAR(reference::scheduled_rate(schedule_of(point.kind), 2, point.updates),
                2 * point.rate, 1e-14);
  }
}

TEST(Schedule, WsdDecaysOverItsGivenSteps) {
  for (const auto& [decay, updates, rate] :
       std::vector<std::tuple<Index, std::uint64_t, double>>{{50, 54, 1},
                                                             {50, 79, 0.6},
                                                             {50, 104, 0.2},
                                                             {100, 29, 0.8},
                                                             {1, 103, 1},
                                                             {1, 104, 0.2}}) {
    Schedule schedule = schedule_of(ScheduleKind::wsd);
    schedule.decay_steps = decay;
    EXPECT_NEAR(rate_factor(schedule, updates), rate, 1e-14);
    EXPECT_NEAR(reference::scheduled_rate(schedule, 1, updates), rate, 1e-14);
  }
}

TEST(Schedule, WarmUpMayEqualOrExceedTheRun) {
  Schedule schedule{.kind = ScheduleKind::cosine, .warmup = 10, .steps = 3, .floor = 0.1};
  EXPECT_DOUBLE_EQ(rate_factor(schedule, 2), 0.3);
  schedule.steps = 10;
  EXPECT_DOUBLE_EQ(rate_factor(schedule, 10), 0.1);
}

}  // namespace
}  // namespace lockstep::test
