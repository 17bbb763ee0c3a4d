// Whatever ends a run, the same command with --resume comes to the state of an unbroken one.

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>

#include "core/index.hpp"
#include "program/program.hpp"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

class Resume : public testing::Test {
 protected:
  std::string job(const std::string& options = "") const {
    return fmt::format(" {} --reduce ordered --val-fraction 0 --threads 1 --resume {}",
                       tiny_run(run), options);
  }

  /// Of a run without a break, in a folder of its own.
  Json unbroken_hash(const std::string& options = "") const {
    const Outcome outcome =
        run_program(0, job(options + " --json --out " + shell_quoted(folder / "unbroken")));
    return Json::parse(outcome.out)["state_hash"];
  }

  void expect_end_at(const Json& hash, Index steps = 4) const {
    EXPECT_EQ(read_summary(run)["state_hash"], hash);
    const std::vector<Json> metrics = read_metrics(run);
    ASSERT_EQ(metrics.size(), steps);
    for (Index step = 1; step <= steps; ++step) EXPECT_EQ(metrics[step - 1]["step"], step);
  }

  std::string contents() const {
    return run_shell("cd " + shell_quoted(run) + " && find . -type f -exec cksum {} + | sort").out;
  }
  std::string checkpoints() const {
    return run_shell("ls " + shell_quoted(run + "/checkpoints")).out;
  }

  const TempFolder folder;
  const std::string run = folder / "a run";
};

TEST_F(Resume, OnOtherRanksInFp16WithSkipsAndTheDefaultMicroBatch) {
  const std::string options = "--dtype fp16 --loss-scale 1e7 --steps 12 --checkpoint-every 3 ";
  const Json hash = unbroken_hash(options);
  ASSERT_EQ(run_program(4, job(options + "--stop-after 7")).status, 0);
  EXPECT_EQ(read_summary(run)["stopped_by"], "--stop-after");
  EXPECT_EQ(checkpoints(), "step-00000006\nstep-00000007\n");
  EXPECT_THAT(run_program(3, job(options)).messages(), ElementsAre());
  expect_end_at(hash, 12);
  EXPECT_EQ(read_summary(run)["skipped_steps"], read_summary(folder / "unbroken")["skipped_steps"]);
  EXPECT_GT(read_summary(run)["skipped_steps"], 0);

  EXPECT_EQ(run_program(0, job(options)).status, 0);
  expect_end_at(hash, 12);
  EXPECT_TRUE(read_summary(run)["stopped_by"].is_null());
}

TEST_F(Resume, R2ThreeRestartsSeeTheSameBatchesAndEachWindowOncePerEpoch) {
  // Each token is its position, and with no rate a step's loss depends on its windows alone.
  std::string text;
  for (char token = 1; token <= 97; ++token) text += token;
  const std::string data = shell_quoted(folder.write("positions.txt", text));
  const std::string options = fmt::format(
      "train --data {} --model {} --val-fraction 0 --seq-len 4 --global-batch 4 --steps 12 --lr 0 "
      "--resume --out ",
      data, shell_quoted(fixture("parity/start")));
  run_program(0, options + shell_quoted(folder / "unbroken"));
  for (const auto& [ranks, last] : {std::pair{2, 2}, {3, 5}, {0, 7}, {4, 12}})
    run_program(ranks, fmt::format("{}{} --stop-after {}", options, shell_quoted(run), last));

  const std::vector<Json> unbroken = read_metrics(folder / "unbroken");
  const std::vector<Json> broken = read_metrics(run);
  ASSERT_EQ(unbroken.size(), 12);
  ASSERT_EQ(broken.size(), 12);
  std::array<double, 2> epochs{};
  for (int step = 0; step < 12; ++step) {
    EXPECT_NEAR(broken[step]["loss"], unbroken[step]["loss"], 1e-6);
    epochs[step / 6] += broken[step]["loss"].get<double>() / 6;
  }
  const Outcome whole = run_program(0, fmt::format("eval --json --seq-len 4 --data {} --model {}",
                                                   data, shell_quoted(fixture("parity/start"))));
  EXPECT_THAT(epochs, testing::Each(testing::DoubleNear(Json::parse(whole.out)["loss"], 1e-6)));
  EXPECT_NE(broken[0]["loss"], broken[6]["loss"]);
}

TEST_F(Resume, R4AfterAKillAtEachWriteSyncAndRenameOfASave) {
  const Json hash = unbroken_hash("--stop-after 2");
  run_program(0, job("--stop-after 1"));
  fs::rename(run, folder / "start");
  const std::string second_step = job("--stop-after 2 --keep 1");
  int kills = 0;
  for (const int rank : {0, 1}) {
    for (int count = 1;; ++count, ++kills) {
      SCOPED_TRACE(fmt::format("rank {}, call {}", rank, count));
      fs::remove_all(run);
      fs::copy(folder / "start", run, fs::copy_options::recursive);
      if (run_shell(program_on(2, with_fault("kill", rank, "/checkpoints", count)) + second_step)
              .status == 0)
        break;
      const Outcome restart = run_program(0, second_step);
      ASSERT_THAT(restart.out, HasSubstr("resuming after step")) << restart.err;
      EXPECT_THAT(restart.messages(), ElementsAre());
      expect_end_at(hash, 2);
    }
  }
  EXPECT_GT(kills, 20);
}

TEST_F(Resume, AfterAKillAtEachWriteSyncAndRenameOfASaveInTheBackground) {
  const std::string options =
      "--steps 1000 --seq-len 4 --global-batch 2 --keep 1 --checkpoint-every 2 --stop-after ";
  const Json hash = unbroken_hash(options + "3");
  run_program(0, job(options + "1"));
  fs::rename(run, folder / "start");
  int kills = 0;
  for (const int rank : {0, 1}) {
    // The save of step 2 is the one in the background. It is over once that of step 3 has begun.
    for (int count = 1;; ++count, ++kills) {
      SCOPED_TRACE(fmt::format("rank {}, call {}", rank, count));
      fs::remove_all(run);
      fs::copy(folder / "start", run, fs::copy_options::recursive);
      ASSERT_NE(run_shell(program_on(2, with_fault("kill", rank, "/checkpoints", count)) +
                          job(options + "3"))
                    .status,
                0);
      if (checkpoints().find("step-00000003") != std::string::npos) break;
      const Outcome restart = run_program(0, job(options + "3"));
      ASSERT_THAT(restart.out, HasSubstr("resuming after step")) << restart.err;
      EXPECT_THAT(restart.messages(), ElementsAre());
      expect_end_at(hash, 3);
    }
  }
  EXPECT_GT(kills, 20);
}

TEST_F(Resume, AfterAKillBeforeTheFirstCheckpointOrDuringTheExport) {
  const Json hash = unbroken_hash();
  EXPECT_NE(run_shell(program_on(1, with_fault("kill", 0, "metrics.jsonl", 3)) + job()).status, 0);
  std::ofstream(run + "/metrics.jsonl", std::ios::app) << R"({"step":3,"lo)";
  EXPECT_NE(run_shell(program_on(1, with_fault("kill", 0, "model.partial", 4)) + job()).status, 0);
  EXPECT_EQ(run_program(0, job()).status, 0);
  expect_end_at(hash);
}

TEST_F(Resume, R5FallsBackLoudlyAndStopsIfNoneIsWhole) {
  run_program(0, job("--checkpoint-every 1 --stop-after 3"));
  const std::string shard = "/checkpoints/step-00000003/state-00001.safetensors";
  fs::resize_file(run + shard, 100);
  EXPECT_THAT(run_program(2, job()).messages(),
              ElementsAre(AllOf(HasSubstr("damaged"), HasSubstr(shard))));
  expect_end_at(unbroken_hash());
  EXPECT_EQ(checkpoints(), "step-00000002\nstep-00000003.damaged\nstep-00000004\n");

  for (const char* step : {"2", "4"})
    fs::remove(run + "/checkpoints/step-0000000" + step + "/manifest.json");
  const std::string before = contents();
  const Outcome outcome = run_program(2, job());
  EXPECT_EQ(outcome.status, 2);
  EXPECT_THAT(outcome.err, HasSubstr("is whole, and starting afresh would bury them"));
  EXPECT_EQ(contents(), before);
}

TEST_F(Resume, R6AFullDiskOnOneRankIsReportedByAllAndSparesEarlierCheckpoints) {
  run_program(0, job("--stop-after 1"));
  const std::string each_status = R"( sh -c '"$0" "$@"; echo status $? >&2')";
  for (const auto& [rank, at, count] :
       {std::tuple{1, "state-", 1}, {1, "state-", 3}, {1, "state-", 5}, {0, "manifest", 2}}) {
    const Outcome outcome = run_shell(
        program_on(2, with_fault("full", rank, at, count) + each_status) + job("--keep 1"));
    EXPECT_THAT(outcome.messages(), ElementsAre(AllOf(HasSubstr("no checkpoint of step 4"),
                                                      HasSubstr(at), HasSubstr("No space left"))));
    EXPECT_THAT(outcome.err, testing::ContainsRegex("status 1\n.*status 1\n"));
    EXPECT_EQ(checkpoints(), "step-00000001\n");
  }
  run_program(0, job());
  expect_end_at(unbroken_hash());
}

TEST_F(Resume, SaysWhichSettingsChangedAndRefusesAnotherModel) {
  run_program(0, job("--stop-after 2"));
  const std::string before = contents();
  Json config = Json::parse(read_file(fixture("parity/start/config.json")));
  config["n_head"] = 1;
  folder.write("tuned/config.json", read_file(fixture("parity/start/config.json")));
  folder.write("tuned/model.safetensors", read_file(run + "/model/model.safetensors"));
  for (const auto& [options, words] :
       {std::pair<std::string, std::string>{"--model nano", "is of another model"},
        {"--model " + shell_quoted(folder.write("config.json", config.dump())), "its n_head is"},
        {"--model " + shell_quoted(folder / "tuned"), "its first_weights is"},
        {"--model " + shell_quoted(fixture("parity/start/config.json")), "not none"},
        {"--steps 1", "ends before the checkpoint of step 2"}}) {
    const Outcome outcome = run_program(0, job(options));
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.messages(), ElementsAre(HasSubstr(words)));
  }
  EXPECT_EQ(contents(), before);

  const std::string more = " --data " + shell_quoted(folder.write("more.txt", "More text."));
  EXPECT_THAT(run_program(0, job("--clip 2 --bucket-size 9 --eval-every 1" + more)).messages(),
              ElementsAre(HasSubstr("--clip was 1.0, and is now 2.0"), HasSubstr("--data was")));
}

TEST_F(Resume, FromARunOfFormatOne) {
  fs::create_directories(run + "/checkpoints");
  fs::copy(fixture("checkpoint-v1/step-00000002"), run + "/checkpoints/step-00000002");
  const std::string model = " --model " + shell_quoted(fixture("checkpoint-v1/config.json"));
  ASSERT_EQ(run_program(2, job("--stop-after 2" + model)).status, 0);
  // These two are from the run that wrote it. The loss shows that the data goes on as it did.
  EXPECT_EQ(read_summary(run)["state_hash"], "bbc1e5252f0eb848613a01dcaf4d1427");
  ASSERT_EQ(run_program(0, job(model)).status, 0);
  EXPECT_NEAR(read_metrics(run).at(0)["loss"], 4.846930, 1e-5);
}

TEST_F(Resume, FromARunOfMuonWithMomentsInBf16) {
  fs::create_directories(run + "/checkpoints");
  fs::copy(fixture("checkpoint-v1/muon"), run + "/checkpoints/step-00000002");
  const std::string model = " --model " + shell_quoted(fixture("checkpoint-v1/config.json"));
  const Outcome refusal = run_program(2, job(model));
  EXPECT_EQ(refusal.status, 2);
  EXPECT_THAT(refusal.messages(), ElementsAre(AllOf(HasSubstr("trained with muon"),
                                                    HasSubstr("checkpoints/step-00000002"))));
  ASSERT_EQ(
      run_program(3, job("--optimizer muon --moment-dtype bf16 --stop-after 2" + model)).status, 0);
  // From the run that wrote it.
  EXPECT_EQ(read_summary(run)["state_hash"], "244e58b868984984239b68068f6ddb90");
  EXPECT_EQ(run_program(0, job("--model " + shell_quoted(run + "/model") + " --out " +
                               shell_quoted(folder / "new")))
                .status,
            0);
}

TEST_F(Resume, KeepsWhatTheUserHasKeptOrAdded) {
  run_program(0, job("--checkpoint-every 1 --keep 0 --stop-after 3"));
  folder.write("a run/model/tokenizer.json", "{}");
  run_program(0, job());
  EXPECT_EQ(checkpoints(), "step-00000001\nstep-00000002\nstep-00000003\nstep-00000004\n");
  EXPECT_EQ(read_file(run + "/model/tokenizer.json"), "{}");
  const std::string before = contents();
  EXPECT_EQ(run_program(2, job()).status, 0);
  EXPECT_EQ(contents(), before);
}

TEST_F(Resume, CheckpointsOfSkippedStepsPushOutNoOther) {
  // One update at this rate takes the weights beyond fp16.
  run_program(0, job("--dtype fp16 --loss-scale 1 --lr 1e9 --steps 9 --max-skips 4 "
                     "--checkpoint-every 1 --keep 1"));
  EXPECT_THAT(checkpoints(), testing::StartsWith("step-00000001\nstep-00000002\n"));
}

TEST_F(Resume, ASignalToOneRankOrToMpirunOrATimeLimitStopsAll) {
  const std::string endless = "--steps 1000000 ";
  const std::string pid = shell_quoted(folder / "pid");
  const std::string note_pid =
      "--bind-to none sh -c " +
      shell_quoted("echo $$ >" + pid + R"($OMPI_COMM_WORLD_RANK; exec "$0" "$@")");
  for (const std::string& target : {"$(cat " + pid + "1)", std::string("$JOB")}) {
    fs::remove_all(run);
    const Outcome outcome =
        during_run(program_on(2, note_pid) + job(endless), run, "kill -USR1 " + target);
    ASSERT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_EQ(read_summary(run)["stopped_by"], "SIGUSR1");
    EXPECT_THAT(checkpoints(), HasSubstr(fmt::format("step-{:08}", read_metrics(run).size())));
  }
  EXPECT_EQ(run_program(3, job(endless + "--time-limit 0.01")).status, 0);
  EXPECT_EQ(read_summary(run)["stopped_by"], "--time-limit");
  const Index steps = read_summary(run)["steps"];
  expect_end_at(unbroken_hash(fmt::format("{}--stop-after {}", endless, steps)), steps);
}

TEST_F(Resume, TwoJobsCannotWriteOneFolder) {
  const std::string command = program_on(0) + job("--steps 1000000");
  const Outcome outcome = during_run(command, run, command + "; echo second $?; kill -USR1 $JOB");
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(outcome.out, HasSubstr("second 2"));
  EXPECT_THAT(outcome.messages(), ElementsAre(HasSubstr("another job is writing")));
  EXPECT_EQ(read_metrics(run).size(), read_summary(run)["steps"]);
}

TEST_F(Resume, AFinishedRunWithNoCheckpointIsNotOverwritten) {
  run_program(0, job("--checkpoint-every 0"));
  EXPECT_EQ(checkpoints(), "");
  EXPECT_THAT(run_program(0, job()).messages(), ElementsAre(HasSubstr("with no checkpoint")));
}

TEST_F(Resume, AFolderThatNotAllRanksSeeIsRefusedAtTheStart) {
  folder.write("0/empty", "");
  folder.write("1/empty", "");
  const std::string apart =
      "cd " + shell_quoted(folder.path()) + R"(/$OMPI_COMM_WORLD_RANK; exec "$0" "$@")";
  const Outcome outcome =
      run_shell(program_on(2, "--bind-to none sh -c " + shell_quoted(apart)) + job("--out run"));
  EXPECT_EQ(outcome.status, 2);
  EXPECT_THAT(outcome.messages(),
              ElementsAre(AllOf(HasSubstr("not all ranks can see"), HasSubstr("rank 1"))));
  EXPECT_FALSE(fs::exists(folder / "0/run"));
}

TEST_F(Resume, BenchSaveReportsARatioAndLeavesNothing) {
  const Outcome outcome = run_program(
      2, "bench save --model nano --rounds 1 --json --out " + shell_quoted(folder.path()));
  const Json result = Json::parse(outcome.out);
  EXPECT_GT(result["bytes"], 12 * 834'304);
  EXPECT_DOUBLE_EQ(result["ratio"],
                   result["save_s"].get<double>() / result["write_s"].get<double>());
  EXPECT_TRUE(fs::is_empty(folder.path()));
}

}  // namespace
}  // namespace lockstep::test
