#include "train/trainer.hpp"

#include <gmock/gmock.h>

#include "core/device_array.hpp"
#include "io/json.hpp"
#include "kernels/cpu/kernels.hpp"
#include "ranks/rig.hpp"
#include "runtime/optimizer_plan.hpp"
#include "support/files.hpp"
#include "train/state_export.hpp"

namespace lockstep::test {
namespace {

struct TrainingRun {
  TrainingRun(const TrainSettings& settings, const World& on)
      : plan(plan_training(settings, runtime_of(on), ignore)), trainer(on, plan) {
    trainer.start_afresh();
  }

  void finish() {
    trainer.run([&](const StepRecord& record) {
      losses.push_back(record.report.loss());
      norms.push_back(record.report.grad_norm());
      EXPECT_EQ(record.step, std::ssize(losses));
    });
  }

  TrainPlan plan;
  Trainer trainer;
  Values losses;
  Values norms;
};

class PyTorchParity : public testing::Test {
 protected:
  PyTorchParity() { follow("parity"); }

  void follow(const std::string& name) {
    folder = fixture(name);
    expected = Json::parse(read_file(folder + "/expected.json"));
    settings.data = {fixture("parity/text.txt")};
    settings.model = folder + "/start";
    settings.val_fraction = 0;
    settings.no_shuffle = true;
    settings.zero = zero_under_test();
    settings.check_every = 3;
    settings.bucket_size = 1;
    settings.budget.steps = expected["steps"].get<Index>();
    settings.seq_len = expected["seq_len"].get<Index>();
    settings.global_batch = expected["global_batch"];
    settings.lr = expected["lr"];
    settings.min_lr = expected["min_lr"].get<double>();
    settings.budget.warmup.steps = expected["warmup"];
    settings.beta2 = expected["beta2"];
    settings.eps = expected["eps"];
    settings.weight_decay = expected["weight_decay"];
    settings.clip = expected["clip"];
  }

  /// Returns the hash of the last state.
  std::string check(double loss_tolerance, double norm_tolerance,
                    std::optional<double> tensor_tolerance, const World& on = shared_world()) {
    TrainingRun run(settings, on);
    run.finish();
    EXPECT_THAT(run.norms, testing::Each(testing::Gt(settings.clip)));
    EXPECT_TRUE(are_close(run.losses, expected["losses"].get<Values>(), loss_tolerance));
    EXPECT_TRUE(are_close(run.norms, expected["norms"].get<Values>(), norm_tolerance));
    if (tensor_tolerance) check_tensors(run, *tensor_tolerance);
    return state_hash(run.trainer.optimizer(), run.plan);
  }

  void check_tensors(const TrainingRun& run, double tolerance) const {
    const SafetensorsReader end(folder + "/end.safetensors");
    const ShardedAdamW& optimizer = run.trainer.optimizer();
    for (ParamId id = 0; id < std::ssize(run.plan.parameters); ++id) {
      const std::vector<float> start = run.plan.source.values_of(id, Random(0));
      for (const auto& [quantity, prefix] :
           {std::pair{Quantity::master, "master/"}, {Quantity::m, "m/"}, {Quantity::v, "v/"}}) {
        // Adam moves a weight as far for rounding noise as for a true gradient.
        if (quantity == Quantity::master && settings.dtype != DType::fp32) continue;
        // Weights are compared by how far they have moved.
        const auto change = [&, is_weight = quantity ==
                                            Quantity::master](const std::vector<float>& values) {
          Values moved(values.begin(), values.end());
          for (std::size_t i = 0; is_weight && i < moved.size(); ++i) moved[i] -= start[i];
          return moved;
        };
        const std::string name = prefix + run.plan.parameters[id].name;
        const Values ours = change(optimizer.read(quantity, id));
        if (rank() != 0) continue;
        EXPECT_LT(relative_distance(ours, change(end.read(name))), tolerance) << name;
      }
    }
  }

  void check_closely() { check(1e-4, 1e-3, 0.005); }

  /// Against a run of make_muon.py.
  void check_muon(const std::string& peer, double loss_tolerance, double tensor_tolerance) {
    settings.optimizer = Rule::muon;
    settings.muon_lr = 2 * settings.lr;
    settings.muon_momentum = 0.9;
    TrainingRun run(settings, shared_world());
    run.finish();
    const SafetensorsReader end(folder + "/muon.safetensors");
    const auto widened = [](const std::vector<float>& values) {
      return Values(values.begin(), values.end());
    };
    EXPECT_THAT(run.norms, testing::Each(testing::Gt(settings.clip)));
    EXPECT_TRUE(are_close(run.losses, widened(end.read(peer + "/losses")), loss_tolerance));
    EXPECT_TRUE(are_close(run.norms, widened(end.read(peer + "/norms")), 10 * loss_tolerance));
    for (ParamId id = 0; id < std::ssize(run.plan.parameters); ++id) {
      const bool has_momentum = peer == "fp64" && !run.plan.parameters[id].group.empty();
      for (const std::string state : {"master", "momentum"}) {
        if (state == "momentum" && !has_momentum) continue;
        Values ours = widened(run.trainer.optimizer().read(
            state == "master" ? Quantity::master : Quantity::momentum, id));
        const std::string name = fmt::format("{}/{}/{}", peer, state, run.plan.parameters[id].name);
        if (rank() != 0) continue;
        Values theirs = widened(end.read(name));
        const std::vector<float> start = run.plan.source.values_of(id, Random(0));
        for (std::size_t i = 0; state == "master" && i < start.size(); ++i) {
          ours[i] -= start[i];
          theirs[i] -= start[i];
        }
        EXPECT_LT(relative_distance(ours, theirs), tensor_tolerance) << name;
      }
    }
  }

  std::string folder;
  Json expected;
  TrainSettings settings;
};

TEST_F(PyTorchParity, WithTheDefaults) { check_closely(); }

TEST_F(PyTorchParity, WithUnevenMicroBatchesAndAllReduce) {
  settings.micro_batch = 2;
  settings.reduce = settings.zero < 2 ? Reduction::allreduce : Reduction::scatter;
  check_closely();
}

TEST_F(PyTorchParity, WithIdleRanksAndReplicatedState) {
  settings.micro_batch = 7;
  settings.zero = 0;
  check_closely();
}

TEST_F(PyTorchParity, WithIdleRanksAndLightRecomputation) {
  settings.micro_batch = 7;
  settings.recompute_light = true;
  check_closely();
}

TEST_F(PyTorchParity, InGroups) {
  settings.micro_batch = 1;
  for (settings.shard_ranks = 1; settings.shard_ranks < ranks(); ++settings.shard_ranks) {
    if (ranks() % settings.shard_ranks == 0 && ranks() <= 4) check_closely();
  }
}

TEST_F(PyTorchParity, WithOrderedMicroBatches) {
  settings.micro_batch = 3;
  settings.reduce = Reduction::ordered;
  check_closely();
}

TEST_F(PyTorchParity, MuonOnGpt2AndLlama) {
  for (const char* model : {"parity", "parity/llama"}) {
    follow(model);
    check_muon("fp64", 1e-5, 0.005);
  }
}

// PyTorch iterates in bf16.
TEST_F(PyTorchParity, MuonLooselyAsPyTorchHasIt) {
  if (ranks() > 2) GTEST_SKIP() << "runs on one and two ranks";
  for (const char* model : {"parity", "parity/llama"}) {
    follow(model);
    check_muon("torch", 1e-3, 0.1);
  }
}

TEST_F(PyTorchParity, MuonInGroups) {
  settings.micro_batch = 1;
  for (settings.shard_ranks = 1; settings.shard_ranks < ranks(); ++settings.shard_ranks) {
    if (ranks() % settings.shard_ranks == 0 && ranks() <= 4) check_muon("fp64", 1e-5, 0.005);
  }
}

TEST_F(PyTorchParity, R13LlamaInShardsWithAnUntiedHead) {
  follow("parity/llama");
  check_closely();
}

TEST_F(PyTorchParity, R13Qwen2WithRecomputation) {
  follow("parity/qwen2");
  settings.recompute = true;
  settings.micro_batch = 3;
  check_closely();
  settings.dtype = DType::bf16;
  check(rounding_of(DType::bf16), 4 * rounding_of(DType::bf16), std::nullopt);
}

// The other models' heads are too small for cuDNN.
TEST_F(PyTorchParity, R13GroupedHeadsOf64Over256TokensInBf16) {
  follow("parity/long");
  settings.dtype = DType::bf16;
  std::vector<std::string> hashes;
  for (const bool recompute : {false, true}) {
    settings.recompute = recompute;
    hashes.push_back(check(rounding_of(DType::bf16), 4 * rounding_of(DType::bf16),
                           8 * rounding_of(DType::bf16)));
  }
  EXPECT_EQ(hashes[0], hashes[1]);
}

TEST_F(PyTorchParity, R13GroupedHeadsThroughPackedMatmuls) {
  if (on_gpu()) GTEST_SKIP() << "takes long on the emulation";
  follow("parity/long");
  check_closely();
}

TEST_F(PyTorchParity, R13GroupedHeadsInPairsOfBf16) {
  if (on_gpu()) GTEST_SKIP() << "is the CPU's";
  follow("parity/long");
  settings.dtype = DType::bf16;
  WorldOptions options = hardware();
  options.context = detail::Access::context(std::make_shared<ContextState>(
      cpu::make_backend(1, cpu::Arithmetic::emulated_bf16_pairs), 1, KernelOptions{}, ignore));
  check(rounding_of(DType::bf16), 4 * rounding_of(DType::bf16), 8 * rounding_of(DType::bf16),
        World(MPI_COMM_WORLD, options));
}

TEST_F(PyTorchParity, InSixteenBitsWithinTheirRounding) {
  for (const DType dtype : {DType::bf16, DType::fp16}) {
    for (const DType gradients : {DType::fp32, dtype}) {
      settings.dtype = dtype;
      settings.grad_dtype = gradients;
      settings.loss_scale = 1024;
      check(rounding_of(dtype), 4 * rounding_of(dtype), std::nullopt);
    }
  }
}

TrainSettings short_run(const std::string& model) {
  TrainSettings settings;
  settings.data = {fixture("parity/text.txt")};
  settings.model = model;
  settings.val_fraction = 0;
  settings.budget.steps = 2;
  return settings;
}

TEST(Trainer, TheSameBitsAtAnyThreadCountAndOnAnyTransport) {
  if (ranks() > 2) GTEST_SKIP() << "runs on one and two ranks";
  if (on_gpu()) GTEST_SKIP() << "a GPU has neither to choose";
  // Wide and long enough for several tiles in each direction of the matmuls.
  const TempFolder folder;
  const ModelConfig config{
      .layers = 1, .heads = 4, .width = 200, .context = 100, .vocabulary = 256};
  TrainSettings settings = short_run(folder.write("config.json", describe_gpt2(config).text));
  settings.global_batch = Index{4} * ranks();
  for (const DType dtype : kAllDTypes) {
    settings.dtype = dtype;
    settings.loss_scale = 256;
    std::vector<std::pair<Values, std::string>> outcomes;
    for (const WorldOptions& options :
         {hardware(1), hardware(4), hardware(16, TransportChoice::messages)}) {
      const World own(MPI_COMM_WORLD, options);
      TrainingRun run(settings, own);
      run.finish();
      outcomes.emplace_back(run.losses, state_hash(run.trainer.optimizer(), run.plan));
    }
    EXPECT_THAT(outcomes, testing::Each(outcomes.front()));
  }
}

TEST(Trainer, TheSameBitsOnEveryRunWithOrWithoutOverlap) {
  // More passes than the ring of batches has slots, with no reference check to wait for them.
  TrainSettings settings = short_run(fixture("parity/start"));
  settings.dtype = DType::bf16;
  settings.seq_len = 8;
  settings.global_batch = Index{6} * ranks();
  settings.micro_batch = 1;
  settings.bucket_size = 1;
  std::vector<std::pair<Values, std::string>> outcomes;
  for (const bool plain : {true, false}) {
    settings.no_overlap = plain;
    settings.check_every = plain ? 1 : 0;
    TrainingRun run(settings, shared_world());
    run.finish();
    outcomes.emplace_back(run.losses, state_hash(run.trainer.optimizer(), run.plan));
  }
  EXPECT_EQ(outcomes[0], outcomes[1]);
}

TEST(Trainer, TheSameBitsWithRecomputation) {
  for (const char* model : {"parity/start", "parity/llama/start"}) {
    TrainSettings settings = short_run(fixture(model));
    settings.dtype = DType::bf16;
    settings.seq_len = 8;
    settings.global_batch = 3;
    settings.check_every = 0;
    std::vector<std::pair<Values, std::string>> outcomes;
    for (const bool recompute : {false, true}) {
      settings.recompute = recompute;
      TrainingRun run(settings, shared_world());
      run.finish();
      outcomes.emplace_back(run.losses, state_hash(run.trainer.optimizer(), run.plan));
    }
    EXPECT_EQ(outcomes[0], outcomes[1]);
  }
}

TEST(Trainer, TheSameBitsWithLightRecomputation) {
  WorldOptions options = hardware();
  options.disable_fast_paths = {"gelu-epilogue"};  // Which it cannot use.
  const World own(MPI_COMM_WORLD, options);
  for (const char* model : {"parity/start", "parity/qwen2/start"}) {
    TrainSettings settings = short_run(fixture(model));
    settings.dtype = DType::bf16;
    settings.seq_len = 8;
    settings.global_batch = 3;
    settings.check_every = 0;
    std::vector<std::string> hashes;
    for (const bool light : {false, true}) {
      settings.recompute_light = light;
      TrainingRun run(settings, own);
      run.finish();
      hashes.push_back(state_hash(run.trainer.optimizer(), run.plan));
    }
    EXPECT_EQ(hashes[0], hashes[1]);
  }
}

TEST(Trainer, TheSameBitsWhereWholeBucketsHoldOnlyTheVocabularysPadding) {
  if (ranks() > 3) GTEST_SKIP() << "more ranks have larger buckets";
  const TempFolder folder;
  // The head comes last, with 63 rows of padding.
  const ModelConfig config{.layers = 1,
                           .heads = 2,
                           .width = 400,
                           .context = 4,
                           .vocabulary = 129,
                           .mlp_width = 8,
                           .tied_head = false};
  TrainSettings settings = short_run(folder.write("config.json", describe_gpt2(config).text));
  settings.reduce = Reduction::ordered;
  settings.global_batch = 3;
  settings.check_every = 1;
  std::vector<std::string> hashes;
  for (const Index bucket_size : {1, 1 << 20}) {
    settings.bucket_size = bucket_size;
    TrainingRun run(settings, shared_world());
    run.finish();
    hashes.push_back(state_hash(run.trainer.optimizer(), run.plan));
    const Tensor& head = run.trainer.optimizer().weight(run.trainer.optimizer().id_of(kHeadWeight));
    const float* padding = static_cast<const float*>(head.data) + Index{129} * 400;
    EXPECT_THAT(download(runtime().stream(), padding, Index{63} * 400), testing::Each(0));
  }
  EXPECT_EQ(hashes[0], hashes[1]);
}

TEST(Trainer, ValidatesAlikeAtEveryStageThoughRanksRunOutOfBatches) {
  TrainSettings settings = short_run(fixture("parity/llama/start"));
  settings.val_fraction = 0.1;
  settings.micro_batch = 1;
  settings.global_batch = 5;
  settings.eval_every = 1;
  Values losses;
  for (settings.zero = 1; settings.zero <= 3; ++settings.zero) {
    TrainingRun run(settings, shared_world());
    losses.push_back(run.trainer.run([](const StepRecord& /*record*/) {})
                         .validation.value_or(Validation())
                         .loss);
  }
  EXPECT_GT(losses[0], 1);
  EXPECT_TRUE(are_close(losses, Values(3, losses[0]), 1e-6));
}

TEST(Trainer, StateAtTheLaterStagesStaysWithinATenthOfTheFormula) {
  constexpr double kParameters = 10'844'160;
  constexpr double kBlock = 1'774'464;
  TrainSettings settings = short_run("mini");
  settings.seq_len = 8;
  for (const auto& [stage, dtype, formula] : {std::tuple(2, DType::fp32, 4 + 12.0 / ranks()),
                                              {3, DType::fp32, 16.0 / ranks()},
                                              {3, DType::bf16, 16.0 / ranks()}}) {
    settings.zero = stage;
    settings.dtype = dtype;
    const TrainPlan plan = plan_training(settings, runtime(), ignore);
    const ParamLayout layout = plan_layout(runtime(), plan.parameters, plan.options);
    EXPECT_LE(Storage::bytes(layout, plan.options), 1.1 * formula * kParameters);
    EXPECT_LE(Storage::staging_bytes(layout, plan.options),
              2.3 * kBlock * (stage == 2 ? 4 : 4 + size_of(dtype)));
  }
}

TEST(Trainer, StateStaysWithinATenthOfTheFormulaOnMini) {
  TrainSettings settings = short_run("mini");
  settings.seq_len = 8;
  for (const DType dtype : kAllDTypes) {
    settings.dtype = dtype;
    const TrainPlan plan = plan_training(settings, runtime(), ignore);
    const ParamLayout layout = plan_layout(runtime(), plan.parameters, plan.options);
    const double formula = dtype == DType::fp32 ? 8 + 8.0 / ranks() : 6 + 12.0 / ranks();
    EXPECT_LE(Storage::bytes(layout, plan.options), 1.1 * formula * 10'844'160);
  }
}

}  // namespace
}  // namespace lockstep::test
