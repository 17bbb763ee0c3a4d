// Waits end at the time-out and name the late rank, unless that is only slow.

#include <chrono>
#include <thread>

#include "api/support.hpp"
#include "comm/activity.hpp"

namespace lockstep::test {
namespace {

void pause_for(double seconds) {
  std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
}

TEST(Stall, R7TheRankThatIsBusyElsewhereIsNamedWithTheStep) {
  if (ranks() < 3 || on_gpu()) GTEST_SKIP() << "needs a rank that waits, beside the one that asks";
  const auto impatient = make_job();
  note_step(7);
  int word = 0;
  if (rank() == 0) {
    impatient->set_timeout(0.1);
    EXPECT_THAT([&] { impatient->receive(1, &word, sizeof word); },
                throws<Error>("0.1 s of waiting for rank 2 in a receive, at step 7"));
  }
  if (rank() == 2) pause_for(1);
  world().barrier();
}

TEST(Stall, SlowWorkThatMakesProgressIsNone) {
  if (ranks() == 1 || on_gpu()) GTEST_SKIP() << "needs CPU ranks";
  const auto impatient = make_job();
  {
    const SlowWork slow("a test");
    world().barrier();
    impatient->set_timeout(0.2);
    if (rank() == 0) pause_for(0.7);
    EXPECT_NO_THROW(impatient->barrier());
  }
  world().barrier();
}

TEST(Stall, TheWatchdogCallsTheUsersHandlerOnlyOnceTheTimeIsUp) {
  std::atomic<bool> called = false;
  const auto handler = [&](const std::string& cause) {
    EXPECT_THAT(cause, testing::HasSubstr("in a test"));
    called = true;
    called.notify_one();
  };
  {
    const Watchdog patient({60, handler}, "a test");
  }
  EXPECT_FALSE(called);
  const Watchdog watchdog({0.01, handler}, "a test");
  called.wait(false);
}

}  // namespace
}  // namespace lockstep::test
