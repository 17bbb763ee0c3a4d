// Every rank runs every test. Tests therefore use EXPECT, which never makes one rank leave early.

#include <gtest/gtest.h>

#include <cstdlib>
#include <iostream>
#include <optional>

#include "lockstep/sharded_adamw.hpp"
#include "ranks/rig.hpp"

namespace {

/// For the ranks that do not print the whole report.
class FailurePrinter final : public testing::EmptyTestEventListener {
 public:
  void OnTestPartResult(const testing::TestPartResult& result) override {
    if (result.failed()) std::cerr << "on rank " << lockstep::test::rank() << ": " << result;
  }
};

lockstep::HostGroup* the_world = nullptr;
const lockstep::World* the_shared_world = nullptr;
lockstep::Communicator* the_communicator = nullptr;

int run_tests(std::optional<lockstep::ShardedAdamW>& survivor) {
  const lockstep::MpiSession session;
  const auto world = lockstep::test::make_job({.timeout = 120});
  the_world = world.get();
  const lockstep::World shared = lockstep::test::make_world(lockstep::test::hardware());
  the_shared_world = &shared;
  const auto communicator = runtime_of(shared).make_communicator();
  the_communicator = communicator.get();
  if (!world->is_root()) {
    testing::TestEventListeners& listeners = testing::UnitTest::GetInstance()->listeners();
    delete listeners.Release(listeners.default_result_printer());
    listeners.Append(new FailurePrinter);
  }
  const int status = RUN_ALL_TESTS();
  survivor = lockstep::ShardedAdamW(shared, {{"w", lockstep::Flat{{1}}, lockstep::Flat{{1}}}});
  the_communicator = nullptr;
  the_shared_world = nullptr;
  the_world = nullptr;
  return status;
}

}  // namespace

lockstep::HostGroup& lockstep::test::world() { return *the_world; }
const lockstep::World& lockstep::test::shared_world() { return *the_shared_world; }
lockstep::Communicator& lockstep::test::shared_communicator() { return *the_communicator; }

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  // Most programs start MPI like this, which allows it no second thread.
  const bool plain =
      std::getenv("LOCKSTEP_TEST_PLAIN_MPI_INIT") != nullptr;  // NOLINT(concurrency-mt-unsafe)
  if (plain) MPI_Init(&argc, &argv);
  // Most also have an optimizer in main(), which outlives MPI.
  std::optional<lockstep::ShardedAdamW> survivor;
  const int status = run_tests(survivor);
  if (plain) MPI_Finalize();
  return status;
}
