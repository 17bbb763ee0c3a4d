// A rank that stops, dies or throws ends the job, with a message that says where.

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "program/program.hpp"

namespace lockstep::test {
namespace {

using testing::Contains;
using testing::ContainsRegex;

class LostRank : public testing::Test {
 protected:
  /// `timeout` ends a job that hangs, with the status 124.
  Outcome run_with(const std::string& mpirun_options, const std::string& options = "") const {
    return run_shell(fmt::format("timeout 60 {} {} --timeout 3 --threads 1 {}",
                                 program_on(ranks, mpirun_options),
                                 tiny_run(folder / std::to_string(runs_++)), options));
  }

  static void expect_end(const Outcome& outcome, const std::string& pattern) {
    EXPECT_THAT(outcome.status, testing::Not(testing::AnyOf(0, 124)));
    EXPECT_THAT(outcome.messages(), Contains(ContainsRegex(pattern))) << outcome.err;
  }

  /// Has a rank sent a signal once the first step has been logged.
  Outcome signal_mid_run(const std::string& signal, const std::string& options) const {
    const std::string script = fmt::format(
        R"(if [ $OMPI_COMM_WORLD_RANK = 1 ]; then (until [ -s {} ]; do sleep 0.02; done; kill -{} $$) & fi; exec "$0" "$@")",
        shell_quoted(folder / fmt::format("{}/metrics.jsonl", runs_)), signal);
    return run_with(
        "--mca odls_base_sigkill_timeout 1 --bind-to none sh -c " + shell_quoted(script),
        "--steps 1000000 --checkpoint-every 0 " + options);
  }

  const TempFolder folder;
  int ranks = 3;

 private:
  mutable int runs_ = 0;
};

TEST_F(LostRank, R7StoppedAtStartUp) {
  const std::string script = R"([ $OMPI_COMM_WORLD_RANK != 1 ] || kill -STOP $$; exec "$0" "$@")";
  expect_end(run_with("--bind-to none sh -c " + shell_quoted(script)),
             "gave up after 3 s .* in MPI's start-up, before the first step");
}

TEST_F(LostRank, R7StoppedInAStep) {
  for (const char* transport : {"--transport auto", "--transport messages"}) {
    expect_end(
        signal_mid_run("STOP", transport),
        "gave up after 3 s of waiting for rank 1 \\(silent\\) in an? [a-z -]+, at step [0-9]+");
  }
}

TEST_F(LostRank, R7StoppedInACheckpoint) {
  expect_end(run_with(with_fault("stop", 2, "state-")),
             "waiting for rank 2 .* during a checkpoint, at step 4");
}

TEST_F(LostRank, R7StoppedAtShutdown) {
  expect_end(run_with(with_fault("stop", 1, "MPI_Finalize")), "in MPI's shutdown, at step 4");
}

TEST_F(LostRank, R7KilledInAStep) {
  // mpirun gives the others a second after SIGTERM, or only until one of them has ended.
  ranks = 2;
  const Outcome outcome = signal_mid_run("KILL", "--timeout 30");
  expect_end(outcome, "terminated at step [0-9]+");
  EXPECT_THAT(outcome.err, ContainsRegex("rank 1"));
}

TEST_F(LostRank, R7ThrowsInAStep) {
  expect_end(run_with(with_fault("full", 0, "metrics.jsonl", 2)),
             "error on rank 0: cannot write .*metrics.jsonl.*, at step 3");
}

TEST_F(LostRank, ACheckpointThatIsSlowerThanTheTimeOutIsNoStall) {
  const Outcome outcome = run_with(with_fault("4.5", 2, "state-"));
  EXPECT_EQ(outcome.status, 0) << outcome.err;
}

TEST_F(LostRank, R8OptionsThatDifferBetweenRanksAreRefusedByName) {
  const std::string script = R"(exec "$0" "$@" --seed $OMPI_COMM_WORLD_RANK)";
  expect_end(run_with("--bind-to none sh -c " + shell_quoted(script)),
             "rank 0 has --seed 0, and another has --seed 1");
}

}  // namespace
}  // namespace lockstep::test
