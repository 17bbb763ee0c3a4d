// The program with --device cuda, linked against the emulation.

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <filesystem>

#include "program/program.hpp"

namespace lockstep::test {
namespace {

using testing::ContainsRegex;
using testing::ElementsAre;
using testing::HasSubstr;

class OnHost : public testing::Test {
 protected:
  /// `settings` are shell assignments for each rank, in which $RANK is its number.
  static Outcome run_on(int ranks, const std::string& settings, const std::string& arguments) {
    const std::string script =
        fmt::format(R"(RANK=$OMPI_COMM_WORLD_RANK; {} exec "$0" "$@")", settings);
    return run_shell(fmt::format("{} --oversubscribe --bind-to none -np {} sh -c {} {} {}",
                                 shell_quoted(LOCKSTEP_MPIRUN), ranks, shell_quoted(script),
                                 shell_quoted(LOCKSTEP_PROGRAM_ON_HOST), arguments));
  }

  std::vector<std::string> gpus_of(int ranks, const std::string& settings,
                                   const std::string& options = "") const {
    const Outcome outcome =
        run_on(ranks, settings, tiny_run(run) + " --seq-len 4 --val-fraction 0 --json " + options);
    std::filesystem::remove_all(run);
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    const Json summary = Json::parse(outcome.out);
    std::vector<std::string> gpus;
    for (const Json& rank : summary["hardware"])
      gpus.push_back(rank["processor"].get<std::string>().substr(9, 9));
    return gpus;
  }

  void expect_refusal(const Outcome& outcome, const std::string& pattern) const {
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.messages(), ElementsAre(ContainsRegex(pattern)));
    EXPECT_FALSE(std::filesystem::exists(run));
  }

  static constexpr const char* kTwoGpus = "CUDA_VISIBLE_DEVICES=0,1";
  const TempFolder folder;
  const std::string run = folder / "run";
};

TEST_F(OnHost, PackedDocumentsFollowTheCpus) {
  const std::string options =
      " --packing documents --seq-len 16 --val-fraction 0 --global-batch 4 --dtype fp16 "
      "--loss-scale 64 --steps 2 --data " +
      fixture("shards-v1/text");
  const auto on = [&](const std::string& out) {
    // Fused attention takes heads of 8.
    return fmt::format("train --model {} --heads 3 --out {}{}", fixture("parity/start/config.json"),
                       shell_quoted(out), options);
  };
  const Outcome outcome = run_on(2, kTwoGpus, on(run));
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_EQ(read_summary(run)["fast_paths"]["fused-attention"], "on");
  ASSERT_EQ(run_program(0, on(folder / "cpu")).status, 0);
  for (const char* name : {"loss", "grad_norm"}) {
    const double expected = read_metrics(folder / "cpu").back()[name];
    EXPECT_NEAR(read_metrics(run).back()[name], expected, 3e-3 * expected);
  }
}

TEST_F(OnHost, LoraDropoutAndQwen3sWindowFollowTheCpus) {
  const std::string config =
      folder.write("config.json", R"({"model_type": "qwen3", "vocab_size": 128,
      "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2,
      "num_key_value_heads": 1, "head_dim": 8, "use_sliding_window": true, "sliding_window": 5,
      "max_window_layers": 0, "initializer_range": 0.3})");
  const std::string small =
      " --seq-len 12 --val-fraction 0 --global-batch 2 --steps 2 --lr 0.1 --model ";
  for (const std::string& options :
       {small + config + " --dtype fp16 --loss-scale 64",
        small + folder / "cpu0/model" + " --lora-rank 3 --dropout 0.2"}) {
    const std::string cpu = folder / (std::filesystem::exists(run) ? "cpu1" : "cpu0");
    std::filesystem::remove_all(run);
    const Outcome outcome = run_on(2, kTwoGpus, tiny_run(run) + options);
    ASSERT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_THAT(outcome.messages(), testing::IsEmpty());
    ASSERT_EQ(run_program(0, tiny_run(cpu) + options).status, 0);
    for (const char* name : {"loss", "grad_norm"}) {
      const double expected = read_metrics(cpu).back()[name];
      EXPECT_NEAR(read_metrics(run).back()[name], expected, 3e-3 * expected);
    }
  }
}

TEST_F(OnHost, ARunFollowsTheCpusAndItsModelCanBeUsed) {
  const std::string options =
      " --warmup 1 --micro-batch 5 --check-every 2 --eval-every 2 --noise-scale";
  const Outcome outcome = run_on(2, kTwoGpus, tiny_run(run) + options);
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.out, HasSubstr("device cuda"));
  EXPECT_THAT(outcome.out, ContainsRegex("hint .*--dtype bf16"));
  EXPECT_THAT(outcome.messages(), testing::IsEmpty());
  ASSERT_EQ(run_program(2, tiny_run(folder / "cpu") + options).status, 0);
  const std::vector<Json> expected = read_metrics(folder / "cpu");
  const std::vector<Json> actual = read_metrics(run);
  ASSERT_EQ(actual.size(), 4);
  for (int step = 0; step < 4; ++step) {
    for (const char* field : {"loss", "grad_norm"})
      EXPECT_NEAR(actual[step][field].get<double>() / expected[step][field].get<double>(), 1, 1e-5)
          << field;
  }
  EXPECT_NEAR(read_summary(run)["val_loss"], read_summary(folder / "cpu")["val_loss"], 1e-5);
  EXPECT_EQ(read_summary(run)["reference_checks"], 3);
  EXPECT_NEAR(actual[3]["noise_scale"].get<double>() / expected[3]["noise_scale"].get<double>(), 1,
              1e-3);

  const std::string model = " --model " + shell_quoted(run + "/model");
  const std::string eval = "eval --json --data " + shell_quoted(fixture("parity/text.txt")) + model;
  EXPECT_NEAR(Json::parse(run_on(2, kTwoGpus, eval).out)["loss"],
              Json::parse(run_program(0, eval).out)["loss"], 1e-5);
  const std::string sample = "sample --tokens 12 --temperature 0" + model;
  EXPECT_EQ(run_on(2, kTwoGpus, sample).out, run_program(0, sample).out);
}

TEST_F(OnHost, AnOrderedRunResumesOnOtherRanksWithTheSameBits) {
  const auto hash_after = [](int ranks, const std::string& out, const std::string& options) {
    const Outcome outcome = run_on(ranks, "CUDA_VISIBLE_DEVICES=0,1,2",
                                   tiny_run(out) +
                                       " --seq-len 4 --global-batch 5 --val-fraction 0 --dtype "
                                       "bf16 --reduce ordered --resume --json " +
                                       options);
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return Json::parse(outcome.out)["state_hash"];
  };
  hash_after(3, run, "--stop-after 2");
  EXPECT_EQ(hash_after(2, run, ""), hash_after(1, folder / "unbroken", ""));
}

TEST_F(OnHost, R10EachRankTakesItsOwnGpu) {
  EXPECT_THAT(gpus_of(3, "CUDA_VISIBLE_DEVICES=5,2,7"),
              ElementsAre("GPU at 05", "GPU at 02", "GPU at 07"));
  EXPECT_THAT(gpus_of(2, "CUDA_VISIBLE_DEVICES=$((RANK + 3))"),
              ElementsAre("GPU at 03", "GPU at 04"));
}

TEST_F(OnHost, R10ASharedGpuIsRefusedUnlessAskedFor) {
  expect_refusal(run_on(3, kTwoGpus, tiny_run(run)), "rank 2 sees 2 GPU.*--share-gpu");
  EXPECT_THAT(gpus_of(3, kTwoGpus, "--share-gpu"),
              ElementsAre("GPU at 00", "GPU at 01", "GPU at 00"));
}

TEST_F(OnHost, ARankWithNoGpuIsNamedAndNothingFallsBackToTheCpu) {
  const std::string only_rank_0 = "CUDA_VISIBLE_DEVICES=$([ $RANK = 1 ] || echo 0)";
  expect_refusal(run_on(2, only_rank_0, tiny_run(run)), "only some ranks have a GPU.*on rank 1");
  expect_refusal(run_on(2, only_rank_0, tiny_run(run) + " --device cuda"),
                 "--device cuda: no CUDA.*on rank 1");
  expect_refusal(run_on(2, kTwoGpus, tiny_run(run) + " --transport messages"),
                 "--transport messages");
}

TEST_F(OnHost, TooLittleMemoryNamesTheNeedTheRoomAndTheOption) {
  expect_refusal(
      run_on(2, std::string(kTwoGpus) + " LOCKSTEP_EMULATED_BYTES=$((RANK ? 1 << 29 : 1 << 32))",
             tiny_run(run)),
      "GPU memory: a rank needs 1.0 GiB, and 512.0 MiB is free.*lower --micro-batch.*on rank 1");
}

TEST_F(OnHost, TheDefaultMicroBatchShrinksToTheSmallestGpuAndAResumeKeepsIt) {
  const auto with_memory = [&](Index bytes, const std::string& options) {
    const std::string gpus =
        fmt::format("{} LOCKSTEP_EMULATED_BYTES=$((RANK ? {} : 1 << 32))", kTwoGpus, bytes);
    return run_on(2, gpus,
                  tiny_run(run) + " --steps 2 --val-fraction 0 --resume --json " + options);
  };
  const auto micro_batch_of = [](const Outcome& outcome) {
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return Json::parse(outcome.out)["settings"]["micro_batch"].get<Index>();
  };
  // A tenth of the room is left free. A sequence takes about 0.26 MB, and the state 0.3.
  constexpr Index kTight = (Index{1} << 30) * 10 / 9 + 1'500'000;
  const Outcome first = with_memory(kTight, "--stop-after 1");
  EXPECT_EQ(micro_batch_of(first), 3);
  EXPECT_THAT(first.messages(),
              ElementsAre(HasSubstr("--micro-batch is 3, since 6 would not fit")));
  const Outcome resumed = with_memory(Index{1} << 32, "");
  EXPECT_EQ(micro_batch_of(resumed), 3);
  EXPECT_THAT(resumed.messages(), testing::IsEmpty());

  std::filesystem::remove_all(run);
  EXPECT_EQ(micro_batch_of(with_memory(kTight, "--reduce ordered --global-batch 40 --steps 1")), 5);
}

TEST_F(OnHost, TheSummarySaysWhichFastPathsRan) {
  const Outcome outcome =
      run_on(1, kTwoGpus,
             tiny_run(run) +
                 " --seq-len 4 --val-fraction 0 --dtype bf16 --disable-fast-paths gelu-epilogue "
                 "--nondeterministic-attention");
  EXPECT_THAT(outcome.out,
              HasSubstr("fast   bias-epilogue, gelu-epilogue (off: as asked), gelu-grad"));
  const Json summary = read_summary(run);
  EXPECT_EQ(summary["fast_paths"]["bias-grad-epilogue"], "on");
  EXPECT_EQ(summary["fast_paths"]["gelu-epilogue"], "off: as asked");
  EXPECT_THAT(summary["fast_paths"]["fused-attention"].get<std::string>(),
              ContainsRegex("^partly: .*heads of 12"));
  EXPECT_EQ(summary["deterministic_attention"], false);
}

TEST_F(OnHost, DoctorNamesWhatFailsOnOneRankAndGoesOn) {
  // Too little for cuBLASLt's workspace.
  const Outcome doctor =
      run_on(2, std::string(kTwoGpus) + " LOCKSTEP_EMULATED_BYTES=$((RANK ? 1 << 24 : 1 << 32))",
             "doctor --bytes 1000");
  EXPECT_EQ(doctor.status, 1);
  EXPECT_THAT(doctor.out, ContainsRegex("products +FAILED on rank 1: out of GPU memory"));
  EXPECT_THAT(doctor.out, ContainsRegex("broadcast +ok"));
}

TEST_F(OnHost, DoctorAndTheBenchmarkRun) {
  const Outcome doctor = run_on(2, kTwoGpus, "doctor --bytes 1000 --json");
  ASSERT_EQ(doctor.status, 0) << doctor.err;
  EXPECT_EQ(Json::parse(doctor.out)["checks"].size(), 29);
  EXPECT_EQ(Json::parse(doctor.out)["fast_paths"]["bf16"]["fused-attention"], "on");
  EXPECT_EQ(Json::parse(doctor.out)["transfers"].size(), 9);
  const Outcome bench =
      run_on(2, kTwoGpus, "bench step --params 30000 --steps 1 --dtype bf16 --json");
  ASSERT_EQ(bench.status, 0) << bench.err;
  EXPECT_EQ(Json::parse(bench.out)["device"], "cuda");
}

}  // namespace
}  // namespace lockstep::test
