#include <fmt/format.h>
#include <gmock/gmock.h>

#include <cmath>

#include <filesystem>
#include "core/host.hpp"

#include "program/program.hpp"

namespace lockstep::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

class Program : public testing::Test {
 protected:
  const TempFolder folder;
  const std::string run = folder / "a run";
  const std::string text = shell_quoted(fixture("parity/text.txt"));
};

TEST_F(Program, SaysSoIfItsLauncherHasPeersThatMpiDoesNotSee) {
  EXPECT_THAT(run_shell(fmt::format("WORLD_SIZE=8 {} {}", program_on(0), tiny_run(run))).messages(),
              ElementsAre(HasSubstr("WORLD_SIZE is 8, but MPI sees this process alone")));
}

TEST_F(Program, ALoneProcessSharesNoSessionFolderWithOthers) {
  // No folder can be made inside a file.
  const Outcome outcome =
      run_shell(fmt::format("OMPI_MCA_orte_tmpdir_base={} {} {}",
                            shell_quoted(folder.write("file", "")), program_on(0), tiny_run(run)));
  EXPECT_EQ(outcome.status, 0) << outcome.err;
}

TEST_F(Program, EvalTokensTakesTheSameWindowsOnAnyRanks) {
  // The rate is too small to move a weight, so each run validates the same model.
  const auto val_loss = [&](int ranks, const std::string& tokens) {
    const std::string options =
        fmt::format(" --steps 1 --lr 1e-30 --micro-batch 2 --json --val-data {} --eval-tokens {}",
                    text, tokens);
    const Outcome outcome =
        run_program(ranks, tiny_run(fmt::format("{}-{}-{}", run, ranks, tokens)) + options);
    return Json::parse(outcome.out)["val_loss"].get<double>();
  };
  const double some = val_loss(1, "0.3k");
  EXPECT_NEAR(val_loss(3, "300"), some, 1e-12);
  const double all = val_loss(1, "0");
  EXPECT_GT(std::abs(all - some), 1e-4);
  EXPECT_EQ(val_loss(1, "1M"), all);
}

TEST_F(Program, TheDefaultsLearnAndTheExportIsWhatWasTrained) {
  const Outcome trained = run_program(
      2, fmt::format("train --data {0} --val-data {0} --out {1} --steps 120 --eval-every 50", text,
                     shell_quoted(run)));
  ASSERT_EQ(trained.status, 0) << trained.err;
  EXPECT_THAT(trained.out,
              AllOf(HasSubstr("threads"), HasSubstr("tokens/s"), Not(HasSubstr("\033"))));

  const std::vector<Json> metrics = read_metrics(run);
  ASSERT_EQ(metrics.size(), 120);
  for (int step = 1; step <= 120; ++step) {
    const Json& record = metrics[step - 1];
    EXPECT_EQ(record["step"], step);
    EXPECT_EQ(record.contains("val_loss"), step == 50 || step == 100 || step == 120);
    EXPECT_DOUBLE_EQ(record["clip_factor"],
                     std::min(1.0, 1 / (record["grad_norm"].get<double>() + 1e-6)));
    EXPECT_NEAR(record["tokens_per_s"].get<double>() * record["step_ms"].get<double>(), 768e3, 1);
  }
  EXPECT_NEAR(metrics[0]["loss"], std::log(256), 0.15);
  EXPECT_DOUBLE_EQ(metrics[0]["lr"], 1e-5);

  const Json summary = read_summary(run);
  EXPECT_EQ(summary["ranks"], 2);
  EXPECT_EQ(summary["steps"], 120);
  EXPECT_EQ(summary["skipped_steps"], 0);
  EXPECT_EQ(summary["reference_checks"], 1);
  EXPECT_LT(summary["val_loss"], 1.5);
  EXPECT_GT(summary["peak_rss_bytes"], summary["state_bytes_per_rank"]);

  const std::string model = shell_quoted(run + "/model");
  const Json evaluated =
      Json::parse(run_program(3, fmt::format("eval --model {} --data {} --json", model, text)).out);
  EXPECT_NEAR(evaluated["loss"], summary["val_loss"], 1e-6);

  const auto sample = [&](int ranks, int seed) {
    return run_program(ranks, fmt::format("sample --model {} --prompt Each --tokens 80 --seed {}",
                                          model, seed))
        .out;
  };
  const std::string written = sample(0, 1);
  EXPECT_EQ(written.size(), 4 + 80 + 1);
  EXPECT_THAT(written, testing::StartsWith("Each "));
  EXPECT_EQ(sample(2, 1), written);
  EXPECT_NE(sample(0, 2), written);
}

TEST_F(Program, EvalAgreesWithPyTorch) {
  const Json result =
      Json::parse(run_program(0, fmt::format("eval --model {} --data {} --seq-len 40 --json",
                                             shell_quoted(fixture("parity/start")), text))
                      .out);
  EXPECT_NEAR(result["loss"], Json::parse(read_file(fixture("parity/expected.json")))["start_loss"],
              1e-5);
  EXPECT_EQ(result["tokens"], (read_file(fixture("parity/text.txt")).size() - 1) / 40 * 40);
}

TEST_F(Program, AConfigFileGivesTheSameRunAsOptions) {
  const auto hash_with = [&](const std::string& name, const std::string& options) {
    return Json::parse(
        run_program(0, tiny_run(folder / name) + " --json " + options).out)["state_hash"];
  };
  const std::string file =
      folder.write("a.toml",
                   "\xef\xbb\xbf# A comment\r\nlr = 0.01\r\nsteps = 99\r\n[train]\r\nglobal_batch "
                   "= 5 # another\r\nno-shuffle = true\r\ndtype = \"bf16\"\r\n");
  const Json from_file = hash_with("a", "--config " + shell_quoted(file));
  EXPECT_EQ(from_file, hash_with("b", "--lr 0.01 --global-batch 5 --no-shuffle --dtype bf16"));
  EXPECT_NE(from_file, hash_with("c", "--lr 0.01 --global-batch 5 --dtype bf16"));
}

TEST_F(Program, DropoutGetsOneNotice) {
  const std::string config = folder.write(
      "config.json",
      R"({"model_type": "gpt2", "n_layer": 1, "n_head": 1, "n_embd": 8, "n_positions": 8, "vocab_size": 256})");
  const Outcome outcome = run_program(2, tiny_run(run) + " --model " + shell_quoted(config));
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(outcome.messages(), ElementsAre(HasSubstr("dropout")));
}

TEST_F(Program, Fp16RecoversFromALossScaleThatIsFarTooHigh) {
  const Outcome outcome = run_program(
      2, tiny_run(run) + " --dtype fp16 --loss-scale 1e12 --warmup 100 --steps 40 --max-skips 3");
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  const std::vector<Json> metrics = read_metrics(run);
  EXPECT_TRUE(metrics.front()["skipped"]);
  EXPECT_TRUE(metrics.front()["grad_norm"].is_null());
  EXPECT_FALSE(metrics.back()["skipped"]);
  const Index skips = read_summary(run)["skipped_steps"];
  EXPECT_FLOAT_EQ(metrics.back()["loss_scale"], std::ldexp(1e12F, -static_cast<int>(skips)));
  EXPECT_DOUBLE_EQ(metrics.back()["lr"], 1e-5 * static_cast<double>(40 - skips));
}

TEST_F(Program, S9FailsOnAllRanksAfterTheStatedNumberOfSkips) {
  // One update at this rate takes the weights beyond fp16.
  const Outcome outcome = run_program(
      2, tiny_run(run) + " --dtype fp16 --loss-scale 8 --lr 1e9 --steps 40 --max-skips 6");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.messages(), ElementsAre(AllOf(HasSubstr("6 skipped steps in a row"),
                                                    HasSubstr("the forward pass overflowed"))));
  std::vector<double> scales;
  for (const Json& record : read_metrics(run)) {
    if (record["skipped"]) scales.push_back(record["loss_scale"]);
  }
  EXPECT_THAT(scales, ElementsAre(8, 8, 8, 8, 8, 8));
  EXPECT_THAT(outcome.out, HasSubstr("step 7 skipped"));
}

TEST_F(Program, ARunThatDivergesNearItsEndFails) {
  const Outcome outcome = run_program(2, tiny_run(run) + " --lr 1e30 --warmup 0");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.messages(), ElementsAre(HasSubstr("diverged")));
  EXPECT_FALSE(std::filesystem::exists(run + "/model"));

  // Weights that fp32 holds, with a loss that it does not.
  std::string weights = read_file(fixture("parity/start/model.safetensors"));
  std::fill(weights.end() - 400, weights.end(), '\x7e');
  folder.write("huge/config.json", read_file(fixture("parity/start/config.json")));
  folder.write("huge/model.safetensors", weights);
  EXPECT_EQ(
      run_program(0, fmt::format("eval --model {} --data {}", shell_quoted(folder / "huge"), text))
          .status,
      1);
}

TEST_F(Program, AClosedConsoleSparesTheRunButALostResultIsAFailure) {
  run_program(0, tiny_run(run) + " | true");
  EXPECT_EQ(read_summary(run)["steps"], 4);
  EXPECT_EQ(run_program(0, "bench step --params 1 --json >/dev/full").status, 1);
}

TEST_F(Program, OpenMpsPinningHidesNoCores) {
  if (bound_cores().count() < 2 || core_quota()) GTEST_SKIP() << "needs two whole cores";
  run_shell("OMP_PROC_BIND=true " + program_on(0) + " " + tiny_run(run));
  EXPECT_EQ(read_summary(run)["hardware"][0]["threads"], bound_cores().count());
  EXPECT_THAT(
      run_shell("OMP_PROC_BIND=true " + program_on(2) + " " + tiny_run(folder / "two")).messages(),
      ElementsAre(HasSubstr("unset OMP_PROC_BIND")));
}

TEST_F(Program, R11ThreadsFollowTheBindingAndUnusedCoresGetOneWarning) {
  if (bound_cores().count() < 2 || core_quota()) GTEST_SKIP() << "needs two whole cores";
  const Outcome bound = run_shell(program_on(1, "--bind-to hwthread") + " " + tiny_run(run));
  EXPECT_THAT(bound.messages(), ElementsAre(HasSubstr("--bind-to none")));
  EXPECT_EQ(read_summary(run)["hardware"][0]["threads"], 1);

  EXPECT_THAT(run_program(1, tiny_run(folder / "free")).messages(), ElementsAre());
  EXPECT_EQ(read_summary(folder / "free")["hardware"][0]["threads"], bound_cores().count());
}

TEST_F(Program, R12FallsBackToMessagesWhenDevShmIsSmall) {
  const auto with_small_shm = [](const std::string& command) {
    return run_shell("unshare --mount --map-root-user sh -c " +
                     shell_quoted("mount -t tmpfs -o size=64m none /dev/shm && " + command));
  };
  if (with_small_shm("true").status != 0) GTEST_SKIP() << "cannot make a mount namespace";
  const std::string options =
      " --model mini --seq-len 8 --global-batch 2 --steps 2 --val-fraction 0 --check-every 0";
  const Outcome outcome = with_small_shm(program_on(2) + " " + tiny_run(run) + options);
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.messages(),
              ElementsAre(AllOf(HasSubstr("/dev/shm"), HasSubstr("falling back to messages"))));
  EXPECT_EQ(read_summary(run)["transport"], "messages");

  run_program(2, tiny_run(folder / "roomy") + options);
  EXPECT_EQ(read_summary(run)["state_hash"], read_summary(folder / "roomy")["state_hash"]);
}

TEST_F(Program, ATerminalGetsABarThroughMpirun) {
  if (run_shell("command -v script").status != 0) GTEST_SKIP() << "needs script(1)";
  const std::string command = program_on(2) + " " + tiny_run(run) + " --model nano --steps 30";
  const Outcome outcome =
      run_shell("TERM=xterm script -qec " + shell_quoted(command) + " /dev/null");
  EXPECT_THAT(outcome.out,
              testing::ContainsRegex("\\[#*\\.+\\] [0-9]+/30  loss .* tokens/s .* left"));
}

TEST_F(Program, BenchStepReportsItsSettingsAndTimes) {
  const Outcome outcome = run_program(
      2, "bench step --params 100001 --dtype bf16 --reduce allreduce --threads 1 --json");
  const Json result = Json::parse(outcome.out);
  EXPECT_EQ(result["params"], 100001);
  EXPECT_EQ(result["ranks"], 2);
  EXPECT_EQ(result["dtype"], "bf16");
  EXPECT_TRUE(result["min_ms"] > 0 && result["min_ms"] <= result["median_ms"]);
}

TEST_F(Program, DoctorChecksEverythingAndTimesEachTransfer) {
  const Outcome outcome = run_program(3, "doctor --bytes 100000 --json");
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.err, HasSubstr("device cpu, since "));
  const Json findings = Json::parse(outcome.out);
  EXPECT_EQ(findings["passed"], true);
  EXPECT_EQ(findings["hardware"].size(), 3);
  EXPECT_EQ(findings["checks"].size(),
            findings["fast_paths"]["bf16"]["native-bf16"] == "on" ? 28 : 24);
  EXPECT_EQ(findings["transfers"].size(), 7);
  for (const Json& transfer : findings["transfers"]) EXPECT_GT(transfer["gb_per_s"], 0);
}

TEST_F(Program, ABuildWithoutCudaTrainsAndSaysWhyNotOnAGpu) {
  const std::string command = shell_quoted(LOCKSTEP_PROGRAM_CPU_ONLY) + " " + tiny_run(run);
  EXPECT_THAT(run_shell(command + " --device cuda").err,
              HasSubstr("--device cuda: this build has no CUDA"));
  const Outcome outcome = run_shell(command);
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(outcome.out, HasSubstr("device cpu, since this build has no CUDA"));
}

TEST_F(Program, HelpIsPrintedOnce) {
  const Outcome outcome = run_program(2, "train --help");
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(outcome.out, HasSubstr("--global-batch"));
  EXPECT_EQ(outcome.out.find("Usage"), outcome.out.rfind("Usage"));
}

}  // namespace
}  // namespace lockstep::test
