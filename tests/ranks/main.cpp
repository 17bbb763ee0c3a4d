// Every rank runs every test. Tests therefore use EXPECT, which never makes one rank leave early.

#include <gtest/gtest.h>

#include <iostream>

#include "ranks/rig.hpp"

namespace {

/// For the ranks that do not print the whole report.
class FailurePrinter final : public testing::EmptyTestEventListener {
 public:
  void OnTestPartResult(const testing::TestPartResult& result) override {
    if (result.failed()) std::cerr << "on rank " << lockstep::test::rank() << ": " << result;
  }
};

lockstep::World* the_world = nullptr;
const lockstep::Runtime* the_runtime = nullptr;

}  // namespace

lockstep::World& lockstep::test::world() { return *the_world; }
const lockstep::Runtime& lockstep::test::runtime() { return *the_runtime; }

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  const lockstep::MpiSession session;
  lockstep::World world(MPI_COMM_WORLD, 120);
  the_world = &world;
  const lockstep::Runtime runtime(world, lockstep::test::hardware(), lockstep::test::ignore);
  the_runtime = &runtime;
  if (!world.is_root()) {
    testing::TestEventListeners& listeners = testing::UnitTest::GetInstance()->listeners();
    delete listeners.Release(listeners.default_result_printer());
    listeners.Append(new FailurePrinter);
  }
  const int status = RUN_ALL_TESTS();
  the_runtime = nullptr;
  the_world = nullptr;
  return status;
}
