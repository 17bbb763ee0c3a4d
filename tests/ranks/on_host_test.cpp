// What only the emulation can see or stage, and that its NCCL refuses what the real one would.

#include <gmock/gmock.h>
#include <nccl.h>

#include <chrono>
#include <thread>

#include "core/cuda/cuda_device.hpp"
#include "cuda_on_host/emulation.hpp"
#include "ranks/rig.hpp"
#include "support/files.hpp"
#include "train/trainer.hpp"

namespace lockstep::test {
namespace {

using emulation::counts;

TEST(SteadyStep, NeitherAllocatesNorWaitsAndLaunchesOncePerBucket) {
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    const Index size = 3 * kBlockSize * ranks();
    Rig rig({{"a", {size}}, {"unused", {1}}}, {.max_norm = 1, .bucket_size = 1},
            {.weight_dtype = dtype, .gradient_dtype = dtype, .callers = dtype == DType::bf16});
    const auto step = [&] {
      rig.begin_micro_batch(MicroBatch::last);
      rig.ops.convert(rig.weight(0), rig.gradient(0).view, *rig.stream);
      rig.finish_gradient(0);
      return rig.launch_step();
    };
    step();
    const emulation::Counts before = counts();
    step();
    const Index ticket = step();
    EXPECT_EQ(counts().allocations, before.allocations);
    EXPECT_EQ(counts().waits, before.waits);
    if (ranks() == 1) {
      // Beside the gradient's: two entries in the ledger, the fold, the tensors' norms, the
      // decision, the coefficients and the update. A caller's missing gradient is hidden, and shown
      // again.
      EXPECT_EQ(counts().launches - before.launches,
                2 * ((dtype == DType::bf16 ? 10 : 8) + rig.optimizer.layout().bucket_count()));
    }
    EXPECT_FALSE(rig.optimizer.results()->read(ticket).skipped());
  }
}

TEST(SteadyStep, TheTrainerAllocatesNothingAndWaitsOnlyForTheStepBefore) {
  TrainSettings settings;
  settings.data = {fixture("parity/text.txt")};
  settings.model = fixture("parity/start");
  settings.dtype = DType::bf16;
  settings.val_fraction = 0;
  settings.seq_len = 8;
  settings.global_batch = ranks();
  settings.budget.steps = 7;
  const TrainPlan plan = plan_training(settings, runtime(), ignore);
  std::vector<emulation::Counts> seen;
  Trainer trainer(shared_world(), plan);
  trainer.start_afresh();
  trainer.run([&](const StepRecord& /*record*/) { seen.push_back(counts()); });
  for (int step = 1; step < 6; ++step) {
    EXPECT_EQ(seen[step].allocations, seen[0].allocations);
    // For a slot of the ring of batches, and for the last step's report and timer.
    EXPECT_EQ(seen[step].waits - seen[step - 1].waits, 3);
  }
  // Should the estimate have been too low.
  EXPECT_THAT([] { runtime().device().allocate(Index{1} << 40); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("is free; lower --micro-batch")));
}

TEST(SteadyStep, ABlockTakesNoMoreLaunchesThanItNeeds) {
  if (ranks() > 1) GTEST_SKIP() << "runs on one rank";
  const TempFolder folder;
  const auto launches_with = [&](const std::string& config, Index layers) {
    TrainSettings settings;
    settings.data = {fixture("parity/text.txt")};
    settings.model = folder.write("config.json", fmt::format(fmt::runtime(config), layers));
    settings.dtype = DType::bf16;
    settings.val_fraction = 0;
    settings.seq_len = 8;
    settings.budget.steps = settings.global_batch = 1;
    settings.check_every = 0;
    const TrainPlan plan = plan_training(settings, runtime(), ignore);
    Trainer trainer(shared_world(), plan);
    trainer.start_afresh();
    emulation::execution = emulation::Execution::own_kernels;  // Attention is then one launch.
    counts() = {};
    trainer.run([](const StepRecord& /*record*/) {});
    emulation::execution = emulation::Execution::everything;
    return counts().launches + counts().matmuls + counts().fused_attentions +
           counts().fused_attention_backwards;
  };
  const auto per_block = [&](const std::string& config) {
    return launches_with(config, 2) - launches_with(config, 1);
  };
  // 12 matmuls, 2 for attention, and 3 for each norm. A Qwen2 adds 2 each for RoPE and SwiGLU.
  EXPECT_EQ(per_block(R"({{"model_type": "gpt2", "n_embd": 32, "n_head": 2, "n_layer": {},
                          "n_positions": 8, "vocab_size": 131}})"),
            20);
  EXPECT_EQ(per_block(R"({{"model_type": "qwen2", "hidden_size": 32, "intermediate_size": 48,
                          "num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 131,
                          "num_hidden_layers": {}, "max_position_embeddings": 8}})"),
            24);
}

TEST(Nccl, AnAsynchronousErrorFailsTheDeviceWithNoCallFromTheHost) {
  if (ranks() != 2) GTEST_SKIP() << "runs on two ranks";
  const Runtime own(make_mpi_group(), hardware());
  const auto communicator = own.make_communicator();
  emulation::break_newest_communicator();
  const auto& device = dynamic_cast<const cuda::CudaDevice&>(own.device());
  while (!device.has_failed()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  EXPECT_THAT([&] { own.stream().synchronize(); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("network error")));
}

TEST(Nccl, AnAbortThatBlocksIsReportedWithItsCause) {
  if (ranks() != 2 || emulation::stream_order() >= 0) GTEST_SKIP() << "takes seconds, so runs once";
  std::string reported;
  WorldOptions options = hardware();
  options.on_stall = [&](const std::string& cause) {
    reported = cause;
    emulation::abort_is_stuck = false;
  };
  Runtime own(make_mpi_group(MPI_COMM_WORLD, stall_policy_of(options)), options);
  auto communicator = own.make_communicator();
  own.world().set_timeout(0.1);
  emulation::abort_is_stuck = true;
  dynamic_cast<cuda::CudaDevice&>(own.device()).fail("a lost link");
  communicator.reset();
  own.world().set_timeout(60);
  EXPECT_THAT(reported, testing::HasSubstr("the shutdown of NCCL (after: a lost link)"));
}

TEST(Nccl, AnOldOneIsRefused) {
  if (ranks() == 1) GTEST_SKIP() << "one rank needs no NCCL";
  emulation::faults().nccl_version = NCCL_VERSION(2, 18, 1);
  EXPECT_THAT([] { runtime().make_communicator(); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("NCCL 2.21 or later")));
  emulation::faults() = {};
}

TEST(Nccl, OnlyTheVersionThatIsKnownToHangGetsANotice) {
  if (ranks() != 2) GTEST_SKIP() << "runs on two ranks";
  std::vector<std::string> notices;
  WorldOptions options = hardware();
  options.notify = [&](const std::string& text) { notices.push_back(text); };
  const Runtime own(make_mpi_group(), options);
  for (const int minor : {25, 26, 27}) {
    emulation::faults().nccl_version = NCCL_VERSION(2, minor, 2);
    notices.clear();
    own.make_communicator();
    EXPECT_EQ(notices.size(), minor == 26 ? 1 : 0) << minor;
  }
  emulation::faults() = {};
}

TEST(Nccl, GpusThatSlurmConfinesAreNamedWithTheCure) {
  if (ranks() != 2) GTEST_SKIP() << "runs on two ranks";
  const Runtime own(make_mpi_group(), hardware());
  emulation::faults().confined_gpus = true;
  EXPECT_THAT([&] { own.make_communicator(); },
              testing::ThrowsMessage<Error>(
                  testing::ContainsRegex("invalid device ordinal.*--gpus-per-node")));
  emulation::faults() = {};
}

TEST(Nccl, TheEmulationRefusesWhatTheManualForbids) {
  if (ranks() != 2) GTEST_SKIP() << "runs on two ranks";
  ncclUniqueId id;
  ncclGetUniqueId(&id);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclComm_t comm = nullptr;
  EXPECT_EQ(ncclCommInitRankConfig(&comm, 2, world().all_gather(id).front(), rank(), &config),
            ncclInProgress);

  const Buffer buffer = runtime().device().allocate(bytes_of<float>(8));
  auto* data = buffer.as<float>();
  std::array<float, 8> on_host{};
  cudaStream_t stream = cuda::CudaStream::of(runtime().stream()).handle();
  EXPECT_EQ(ncclAllReduce(data, data, 8, ncclFloat32, ncclSum, comm, stream), ncclInvalidUsage)
      << "before start-up has ended";
  ncclResult_t state = ncclInProgress;
  ncclCommGetAsyncError(comm, &state);
  EXPECT_EQ(state, ncclSuccess);
  float* other_piece = data + Index{4} * (1 - rank());
  EXPECT_EQ(ncclReduceScatter(data, other_piece, 4, ncclFloat32, ncclSum, comm, stream),
            ncclInvalidArgument);
  EXPECT_EQ(ncclAllGather(other_piece, data, 4, ncclFloat32, comm, stream), ncclInvalidArgument);
  EXPECT_EQ(ncclAllReduce(data, data, 9, ncclFloat32, ncclSum, comm, stream), ncclInvalidArgument);
  EXPECT_EQ(ncclAllReduce(on_host.data(), data, 8, ncclFloat32, ncclSum, comm, stream),
            ncclInvalidArgument);
  EXPECT_EQ(ncclBroadcast(data, data, 8, ncclFloat32, 2, comm, stream), ncclInvalidArgument);
  ncclCommAbort(comm);
}

}  // namespace
}  // namespace lockstep::test
