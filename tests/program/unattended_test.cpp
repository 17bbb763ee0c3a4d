// A run that nobody watches: signals, faulty ranks, spikes, divergence, and files that change under
// it.

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <csignal>
#include <cstring>
#include <filesystem>
#include <utility>

#include "io/safetensors.hpp"
#include "program/program.hpp"
#include "support/token_files.hpp"

namespace lockstep::test {
namespace {

class Unattended : public testing::Test {
 protected:
  std::string job(const std::string& options = "") const {
    return fmt::format(" {} --reduce ordered --val-fraction 0 --threads 1 --seq-len 16 {}",
                       tiny_run(run), options);
  }
  std::string endless(const std::string& options = "") const {
    return job("--steps 1e6 " + options);
  }
  /// With other data than the fixture's.
  std::string job_on(const std::string& data, const std::string& options) const {
    return fmt::format(
        " train --data {} --model {} --out {} --val-fraction 0 --threads 1 --seq-len 16 --warmup 2 "
        "{}",
        shell_quoted(data), shell_quoted(fixture("parity/start")), shell_quoted(run), options);
  }
  static std::string long_text(int copies) {
    std::string text;
    for (int copy = 0; copy < copies; ++copy) text += read_file(fixture("parity/text.txt"));
    return text;
  }

  std::string checkpoints() const {
    return run_shell("ls " + shell_quoted(run + "/checkpoints")).out;
  }
  bool has(const std::string& name) const { return std::filesystem::exists(run + "/" + name); }

  static auto says(const std::string& pattern) {
    return testing::Contains(testing::ContainsRegex(pattern));
  }

  const TempFolder folder;
  const std::string run = folder / "a run";
  const std::string pid = shell_quoted(folder / "pid");
  const std::string noting_pids =
      "--bind-to none sh -c " +
      shell_quoted("echo $$ >" + pid + R"($OMPI_COMM_WORLD_RANK; exec "$0" "$@")");
};

TEST_F(Unattended, R14ATerminationOfOneRankSavesAndExportsNothing) {
  // The export of this stop must not pass for a later one's.
  ASSERT_EQ(run_program(0, endless("--stop-after 1")).status, 0);
  const std::string first_export = read_file(run + "/model/model.safetensors");
  for (const std::string signal : {"TERM", "INT"}) {
    std::filesystem::remove(run + "/metrics.jsonl");
    const Outcome outcome = during_run(program_on(2, noting_pids) + endless("--resume"), run,
                                       fmt::format("kill -{} $(cat {}1)", signal, pid));
    ASSERT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_EQ(read_summary(run)["stopped_by"], "SIG" + signal);
    EXPECT_TRUE(read_summary(run)["state_hash"].is_null());
    EXPECT_THAT(checkpoints(), testing::HasSubstr(fmt::format(
                                   "step-{:08}", read_metrics(run).back()["step"].get<Index>())));
  }
  EXPECT_EQ(read_file(run + "/model/model.safetensors"), first_export);
  run_program(0, endless("--resume --stop-after " + read_summary(run)["steps"].dump()));
  EXPECT_NE(read_file(run + "/model/model.safetensors"), first_export);
}

TEST_F(Unattended, R14ASignalEndsALongValidationWhichAResumeMakesUpFor) {
  // It would take a minute.
  const std::string validation =
      " --eval-tokens 0 --val-data " + shell_quoted(folder.write("long.txt", long_text(8000)));
  const Outcome outcome =
      during_run(program_on(2, noting_pids) + job("--steps 2 --checkpoint-every 0" + validation),
                 run, fmt::format("kill -TERM $(cat {}1)", pid));
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_EQ(checkpoints(), "step-00000002\n");
  EXPECT_TRUE(read_summary(run)["val_loss"].is_null());
  EXPECT_EQ(run_program(0, "train --resume --eval-tokens 64 --out " + shell_quoted(run)).status, 0);
  EXPECT_TRUE(read_summary(run)["val_loss"].is_number() &&
              read_summary(run)["stopped_by"].is_null() && has("model"));
}

TEST_F(Unattended, ASecondTerminationEndsTheJobAtOnce) {
  const std::string slow_disk = fmt::format("LD_PRELOAD={} FAULT=20 FAULT_AT=state- FAULT_COUNT=1 ",
                                            shell_quoted(LOCKSTEP_FAULT_INJECTOR));
  EXPECT_EQ(during_run(slow_disk + program_on(0) + endless("--checkpoint-every 0"), run,
                       "kill $JOB; sleep 0.3; kill $JOB")
                .status,
            128 + SIGTERM);
}

TEST_F(Unattended, R16AJobWhoseFolderWasReplacedWritesNoMore) {
  const std::string other = program_on(0) + job("--checkpoint-every 0") + " >/dev/null";
  const std::string list = "find " + shell_quoted(run) + " -type f -exec cksum {} + | sort";
  const std::string before = shell_quoted(folder / "before");
  const Outcome outcome =
      during_run(program_on(0) + endless("--checkpoint-every 3"), run,
                 fmt::format("kill -STOP $JOB; sleep 0.1; rm -r {}; {}; {} >{}; kill -CONT $JOB",
                             shell_quoted(run), other, list, before));
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.messages(), says("has been removed or replaced"));
  EXPECT_EQ(run_shell(list).out, read_file(folder / "before"));
}

TEST_F(Unattended, R16AFolderThatGoesInTheMiddleOfAWriteIsNamedAsTheCause) {
  for (const auto& [options, written] : {std::pair{"--checkpoint-every 2", "state-"},
                                         {"--checkpoint-every 2 --no-background-save", "state-"},
                                         {"--checkpoint-every 0", "model.safetensors"}}) {
    const Outcome outcome = run_shell(fmt::format(
        "LOCKSTEP_SUPERVISED=1 LD_PRELOAD={} FAULT=stop FAULT_AT={} FAULT_COUNT=1 {} & JOB=$!; "
        "while grep -q '^State:.[RSD]' /proc/$JOB/status; do sleep 0.02; done; "
        "rm -r {}; kill -CONT $JOB; wait $JOB",
        shell_quoted(LOCKSTEP_FAULT_INJECTOR), written, program_on(0) + job(options),
        shell_quoted(run)));
    EXPECT_EQ(outcome.status, 1) << options;
    EXPECT_THAT(outcome.messages(), says("has been removed or replaced")) << options;
    EXPECT_THAT(outcome.err, testing::HasSubstr("lockstep-event: final")) << options;
    EXPECT_FALSE(std::filesystem::exists(run)) << options;
  }
}

TEST_F(Unattended, R17ADivergedResumeKeepsTheExportAndSaysTheWayBack) {
  ASSERT_EQ(run_program(0, job("--dtype fp16 --loss-scale 64 --keep 1")).status, 0);
  const std::string good = read_file(run + "/model/model.safetensors");
  const Outcome outcome = run_program(
      2, "train --resume --lr 1e3 --steps 34 --checkpoint-every 1 --out " + shell_quoted(run));
  EXPECT_EQ(outcome.status, 1);
  EXPECT_EQ(read_file(run + "/model/model.safetensors"), good);
  const std::string advice = outcome.messages().back();
  ASSERT_THAT(advice, testing::ContainsRegex(
                          "diverged.*lockstep train --resume-from .*step-00000004' --out NEW$"));
  const std::string words = advice.substr(advice.rfind("train --"));
  ASSERT_EQ(run_shell(fmt::format("cd {} && {} {} --steps 6", shell_quoted(folder.path()),
                                  program_on(0), words))
                .status,
            0);
  EXPECT_EQ(read_metrics(folder / "NEW").front()["step"], 5);
  EXPECT_EQ(read_summary(folder / "NEW")["settings"]["lr"], 1e-3);
  EXPECT_EQ(read_summary(folder / "NEW")["settings"]["dtype"], "fp16");
}

TEST_F(Unattended, R18ARunThatDivergesOrNeverStepsFailsWithoutAnExport) {
  for (const char* options :
       {"--lr 1e30 --warmup 0 --steps 40", "--dtype fp16 --loss-scale 1e30"}) {
    std::filesystem::remove_all(run);
    const Outcome outcome = run_program(0, job(options));
    EXPECT_EQ(outcome.status, 1);
    EXPECT_THAT(outcome.messages(), says("its loss is not finite|every step was skipped"));
    EXPECT_FALSE(has("model"));
  }
}

TEST_F(Unattended, R18DivergenceIsSeenThoughMostSequencesAreMasked) {
  std::string mask(64, 0);
  mask[3] = 1;  // In the second sequence alone.
  const std::string data = folder.write("masked.bin", llmq_file(Ids(512, 1), mask));
  EXPECT_THAT(
      run_program(0, job_on(data, "--lr 1e30 --steps 4 --no-shuffle --global-batch 31")).messages(),
      says("its loss is not finite"));
}

TEST_F(Unattended, R19AForwardPassThatOverflowsIsTracedAndSparesTheLossScale) {
  ASSERT_EQ(
      run_program(0, job("--lr 0 --model " + shell_quoted(fixture("parity/llama/start")))).status,
      0);
  std::string bytes = read_file(run + "/model/model.safetensors");
  const SafetensorsReader weights(run + "/model/model.safetensors");
  for (const std::string name :
       {"model.layers.1.mlp.up_proj.weight", "model.layers.1.mlp.gate_proj.weight"}) {
    std::vector<float> values = weights.read(name);
    for (float& value : values) value *= 3000;
    std::memcpy(&bytes[weights.entries().at(name).bytes.begin], values.data(),
                values.size() * sizeof(float));
  }
  folder.write("hot/model.safetensors", bytes);
  folder.write("hot/config.json", read_file(run + "/model/config.json"));
  std::filesystem::remove_all(run);
  const Outcome outcome = run_program(
      2, job("--dtype fp16 --zero 3 --max-skips 3 --model " + shell_quoted(folder / "hot")));
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.messages(), says("the forward pass overflowed, first in or just after "
                                       "model.layers.1.mlp.up_proj, at loss scale 65536"));

  std::filesystem::remove_all(run);
  run_program(0, job("--dtype fp16 --loss-scale 1e30 --model " +
                     shell_quoted(fixture("parity/llama/start"))));
  EXPECT_EQ(read_metrics(run)[0]["skip_cause"], "gradient not finite in lm_head.weight");
}

TEST_F(Unattended, R20DataThatChangesUnderTheRunIsNamed) {
  for (const auto& [change, words] :
       {std::pair{": >", "has been truncated"}, {"printf x 1<>", "has been written to"}}) {
    std::filesystem::remove_all(run);
    const std::string data = folder.write("data.txt", long_text(100));
    const Outcome outcome = during_run(
        "timeout 60 " + program_on(0) + job_on(data, "--steps 1e6 --checkpoint-every 20"), run,
        change + shell_quoted(data));
    EXPECT_EQ(outcome.status, 1);
    EXPECT_THAT(outcome.messages(), says(fmt::format("data.txt {}", words)));
  }
}

TEST_F(Unattended, ATouchOfTheDataLosesNoStep) {
  const std::string data = folder.write("data.txt", long_text(100));
  const Outcome outcome =
      during_run(program_on(0) + job_on(data, "--steps 1e6 --checkpoint-every 0"), run,
                 fmt::format("touch {}; kill $JOB", shell_quoted(data)));
  EXPECT_EQ(outcome.status, 1);
  const std::size_t steps = read_metrics(run).size();
  EXPECT_THAT(outcome.messages(), says(fmt::format("written to.* Step {} is saved", steps)));
  EXPECT_EQ(checkpoints(), fmt::format("step-{:08}\n", steps));
}

TEST_F(Unattended, SavedOptionsCanBeTakenBack) {
  run_program(0, job("--skip-steps 2,5 --val-data " + shell_quoted(fixture("parity/text.txt"))));
  const std::string resume = "train --resume --out " + shell_quoted(run);
  ASSERT_EQ(run_program(0, resume + " --skip-steps '' --val-fraction 0 --steps 6").status, 0);
  EXPECT_EQ(read_summary(run)["skipped_steps"], 1);
  EXPECT_TRUE(read_summary(run)["val_loss"].is_null());
  EXPECT_EQ(run_program(0, resume).status, 0);
}

TEST_F(Unattended, R21R22R23AResumeSaysWhatHasChanged) {
  const auto validating = [&](const char* name, const std::string& text) {
    return " --resume --val-data " + shell_quoted(folder.write(name, text));
  };
  run_program(0, job("--steps 20" + validating("a.txt", long_text(1))));
  const double first = read_summary(run)["val_loss"];
  run_program(0, job("--steps 20" + validating("b.txt", std::string(99, '#'))));
  EXPECT_GT(read_summary(run)["val_loss"], first + 0.1);
  const Outcome longer = run_program(0, job("--resume --steps 40 --seq-len 8"));
  EXPECT_THAT(longer.messages(), says("the learning rate jumps from 0.0001 to 0.000587"));
  EXPECT_THAT(longer.messages(), says("the same share of the epoch.*repeats"));
  EXPECT_THAT(run_program(0, job("--steps 30 --warmup 100 --out " + shell_quoted(folder / "short")))
                  .messages(),
              says("rises only to 0.0003, and never to 0.001"));
}

TEST_F(Unattended, R24AnAuditNamesARankThatRoundsTowardZero) {
  for (const int ranks : {2, 3}) {
    std::filesystem::remove_all(run);
    // Rank 0 writes the log of step 24 once it has computed step 25.
    const Outcome outcome =
        run_shell(program_on(ranks, with_fault("truncate", 0, "metrics.jsonl", 24)) +
                  job("--steps 60 --audit-every 10 --checkpoint-every 20"));
    EXPECT_EQ(outcome.status, 1);
    EXPECT_THAT(
        outcome.messages(),
        says(ranks == 2 ? "audit after step 30 .* rank 0 .host .* and rank 1 .host "
                        : "audit after step 30 .* rank 0 .host [^)]*\\)* computed another"));
    EXPECT_EQ(checkpoints(), "step-00000020\n");
    EXPECT_FALSE(has("model"));
  }
  // By default, each checkpoint has an audit before it.
  std::filesystem::remove_all(run);
  EXPECT_THAT(
      run_shell(program_on(3, with_fault("truncate", 0, "metrics.jsonl", 2)) + job()).messages(),
      says("the audit after step 4 failed"));
  std::filesystem::remove_all(run);
  EXPECT_THAT(run_program(0, job("--audit-every 1")).messages(),
              says("--audit-every is off, since one rank"));
}

TEST_F(Unattended, AJunkBatchIsSkippedTracedAndGoneRound) {
  // In order, step 90 has the bytes from 89 x 32 on.
  const std::string junk(33, '~');
  const std::string good = long_text(2).substr(0, 89 * 32 - 7);
  folder.write("data/1.txt", good);
  const std::string bad = folder.write("data/2.txt", "1234567" + junk + long_text(1));
  const std::string options =
      "--no-shuffle --global-batch 2 --steps 100 --lr 3e-3 --reduce ordered --checkpoint-every 10 "
      "--keep 1 --keep-every 40 ";
  run_shell(program_on(0) + job_on(folder / "data", options + "--skip-spikes 6 --stop-after 85"));
  const Outcome outcome = run_program(2, "train --resume --out " + shell_quoted(run));
  EXPECT_THAT(outcome.out,
              testing::ContainsRegex("step 90 skipped: a spike .* risen most: transformer"));
  EXPECT_THAT(read_metrics(run)[89]["skip_cause"].dump(), testing::HasSubstr("spike"));
  EXPECT_EQ(read_summary(run)["skipped_steps"], 1);
  EXPECT_EQ(checkpoints(), "step-00000040\nstep-00000080\nstep-00000100\n");

  const Json batch = Json::parse(run_program(0, "data --step 90 --json " + shell_quoted(run)).out);
  EXPECT_EQ(batch["sequences"],
            Json::array({{{"file", bad}, {"offset", 7}, {"text", junk.substr(16)}},
                         {{"file", bad}, {"offset", 23}, {"text", junk.substr(16)}}}));
  EXPECT_THAT(run_program(0, "data --step 101 " + shell_quoted(run)).messages(),
              says("has no step 101"));

  const std::string round = folder / "round";
  const std::string command =
      fmt::format("train --resume-from {} --skip-spikes 0 --skip-steps 90 --max-skips 1 --out ",
                  shell_quoted(run + "/checkpoints/step-00000080"));
  ASSERT_EQ(run_program(3, command + shell_quoted(round)).status, 0);
  EXPECT_EQ(read_summary(round)["state_hash"], read_summary(run)["state_hash"]);
  EXPECT_TRUE(read_metrics(round)[9]["loss"].is_null());
  EXPECT_THAT(run_program(0, command + shell_quoted(run) + " --resume").messages(),
              says("needs another --out"));
}

TEST_F(Unattended, DataFollowsAShuffleAndABatchSizeThatChanges) {
  const std::string text = long_text(1);
  const std::string data = folder.write("data.txt", text);
  run_shell(program_on(0) + job_on(data, "--lr 0 --global-batch 3 --stop-after 2"));
  run_program(0, "train --resume --global-batch 1 --steps 4 --out " + shell_quoted(run));
  const Json sequences =
      Json::parse(run_program(0, "data --step 4 --json " + shell_quoted(run)).out)["sequences"];
  ASSERT_EQ(sequences.size(), 1);
  const std::string window = text.substr(sequences[0]["offset"].get<std::size_t>(), 17);
  const Outcome eval = run_program(
      0, fmt::format("eval --json --seq-len 16 --model {} --data {}", shell_quoted(run + "/model"),
                     shell_quoted(folder.write("one.txt", window))));
  EXPECT_NEAR(Json::parse(eval.out)["loss"], read_metrics(run)[3]["loss"], 1e-6);
  folder.write("data.txt", "Other " + text);
  EXPECT_THAT(run_program(0, "data --step 4 " + shell_quoted(run)).messages(),
              says("has changed since"));
}

TEST_F(Unattended, AFailureToWriteInTheBackgroundEndsTheRunWithItsCause) {
  const Outcome later = run_shell("timeout 60 " + program_on(2, with_fault("full", 1, "state-")) +
                                  endless("--checkpoint-every 200"));
  EXPECT_EQ(later.status, 1);
  EXPECT_THAT(
      later.messages(),
      testing::ElementsAre(testing::ContainsRegex("no checkpoint of step 200: .*No space left")));
  EXPECT_LT(read_metrics(run).size(), 400);
  EXPECT_EQ(checkpoints(), "");
}

TEST_F(Unattended, TrainingGoesOnBesideADiskThatIsSlowerThanTheTimeOut) {
  const Outcome outcome = during_run(
      program_on(2, with_fault("3", 1, "state-")) +
          endless("--checkpoint-every 100 --timeout 1 --time-limit 2"),
      run,
      fmt::format(
          "until [ $(wc -l <{0}/metrics.jsonl) -gt 150 ]; do sleep 0.02; done; ls {0}/checkpoints",
          shell_quoted(run)));
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.out, testing::HasSubstr("step-00000100.partial"));
}

TEST_F(Unattended, BadOptionsAreRefusedByName) {
  for (const auto& [options, words] :
       {std::pair{"--skip-steps 7-5", "--skip-steps takes steps from 1"},
        {"--skip-steps 1,x", "--skip-steps"},
        {"--skip-spikes -1", "--skip-spikes must be"},
        {"--resume-from nowhere", "--resume-from: nowhere is no checkpoint"},
        {"--muon-lr 1", "need --optimizer muon"}}) {
    const Outcome outcome = run_program(0, job(options));
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.messages(), says(words));
  }
  EXPECT_THAT(run_program(0, "train --resume --out " + shell_quoted(run)).messages(),
              says("--data is required"));
  EXPECT_FALSE(std::filesystem::exists(run));
}

}  // namespace

}  // namespace lockstep::test
