// What only the CUDA back end has, on real GPUs and in the emulation alike.

#include <gmock/gmock.h>

#include "core/cuda/cuda_device.hpp"
#include "lockstep/sharded_adamw.hpp"
#include "optim/rules/muon.hpp"
#include "ranks/rig.hpp"

namespace lockstep::test {
namespace {

using testing::HasSubstr;

class Cuda : public testing::Test {
 protected:
  void SetUp() override {
    if (!on_gpu()) GTEST_SKIP() << "needs LOCKSTEP_TEST_DEVICE=cuda";
  }
};

using Graph = cuda::Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

Graph capture(cudaStream_t stream, const std::function<void()>& work) {
  cuda::check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), "capturing");
  work();
  cudaGraph_t captured = nullptr;
  cuda::check(cudaStreamEndCapture(stream, &captured), "capturing");
  const cuda::Owned<cudaGraph_t, cudaGraphDestroy> owner(captured);
  cudaGraphExec_t graph = nullptr;
  cuda::check(cudaGraphInstantiate(&graph, captured, 0), "capturing");
  return Graph(graph);
}

/// Everything that each step reports, and the state after the last.
std::string train(DType dtype, bool replay, const UpdateRule* rule = nullptr) {
  const Index size = kBlockSize * ranks() + 6;
  Rig rig({{"a", {2, size / 2}}, {"unused", {1, 3}}, {"b", {size / 2, 2}}},
          {.adamw = {.lr = 0.1},
           .max_norm = 1,
           .schedule = {.kind = ScheduleKind::cosine, .warmup = 2, .steps = 6},
           .loss_scaling = {.initial = 8, .dynamic = true, .growth_interval = 2},
           .bucket_size = 1,
           .check_every = 4},
          {.weight_dtype = dtype,
           .gradient_dtype = dtype,
           .callers = dtype == DType::bf16,
           .rule = rule});
  const Buffer source = rig.backend.device->allocate(bytes_of<float>(size));
  const auto backward = [&] {
    rig.begin_micro_batch(MicroBatch::last);
    for (const ParamId id : {2, 0}) {
      rig.ops.convert(source.view(DType::fp32), rig.gradient(id).view, *rig.stream);
      rig.finish_gradient(id);
    }
    rig.end_backward();
  };

  cudaStream_t stream = cuda::CudaStream::of(*rig.stream).handle();
  Graph graph;
  std::string log;
  for (int step = 0; step < 8; ++step) {
    Values gradient = random_values(size, 10 * step + rank());
    if (step == 2 && rank() + 1 == ranks()) gradient.back() = kNan;
    rig.stream->copy_now(source.data(), encode(gradient, DType::fp32).data(), source.bytes());
    if (step == 4) rig.optimizer.groups().set({.lr = 0.3});
    const bool replays = replay && step >= 1 && step <= 5;
    if (replays && !graph) {
      graph = capture(stream, [&] {
        backward();
        rig.optimizer.capture_step();
      });
    }
    replays ? cuda::check(cudaGraphLaunch(graph.get(), stream), "replaying") : backward();
    const StepResult result = rig.optimizer.results()->read(replays ? rig.optimizer.count_replay()
                                                                    : rig.optimizer.step());
    EXPECT_EQ(result.skipped(), step == 2);
    EXPECT_EQ(result.loss_scale, (std::array{8, 8, 16, 8, 8, 16, 16, 32}[step]));
    log += fmt::format("{} {} {};", result.lr, result.grad_norm, result.clip_factor);
  }
  // The check that fell due during the replays ran on the first plain step after them.
  EXPECT_EQ(rig.optimizer.reference_checks(), 3);
  return log + rig.local_bits();
}

TEST_F(Cuda, AReplayedGraphFollowsTheRateTheLossScaleAndSkips) {
  for (const DType dtype : {DType::fp32, DType::bf16})
    EXPECT_TRUE(train(dtype, true) == train(dtype, false));
  const UpdateRule* muon = &muon_rule(DType::bf16, DType::bf16);
  EXPECT_TRUE(train(DType::bf16, true, muon) == train(DType::bf16, false, muon));
}

TEST_F(Cuda, ReplaysNoticeRanksThatDisagreeAndCallsOutOfTurn) {
  const Context& context = shared_world().context();
  ShardedAdamW optimizer(shared_world(), {{"w", context.zeros({1}), context.zeros({1})}});
  optimizer.step();
  EXPECT_THROW(optimizer.capture_step(), UsageError);
  EXPECT_THROW(optimizer.count_replay(), UsageError);
  const Graph graph = capture(context.stream(), [&] {
    EXPECT_THROW(optimizer.step(), UsageError);
    optimizer.capture_step();
  });
  if (rank() == 1) optimizer.set_lr(0.5);
  cuda::check(cudaGraphLaunch(graph.get(), context.stream()), "replaying");
  EXPECT_EQ(optimizer.count_replay().skip_reason(),
            ranks() > 1 ? SkipReason::ranks_disagree : SkipReason::none);
  optimizer.no_gradient(0);
  EXPECT_THROW(optimizer.count_replay(), UsageError);
  optimizer.step();
}

TEST_F(Cuda, AnAbsentRankEndsEveryWaitAtTheDeadline) {
  if (ranks() != 2) GTEST_SKIP() << "runs on two ranks";
  Runtime own(make_mpi_group(), hardware());
  const auto communicator = own.make_communicator();
  const Buffer buffer = communicator->allocate(8);
  const auto event = own.device().create_event();
  communicator->all_gather(buffer.view(DType::fp32), own.stream());
  own.stream().synchronize();
  own.world().set_timeout(0.2);
  if (rank() == 0) {
    communicator->all_gather(buffer.view(DType::fp32), own.stream());
    own.stream().record(*event);
    const auto gives_up = testing::ThrowsMessage<Error>(
        HasSubstr("0.2 s of waiting for the other ranks in an all-gather"));
    EXPECT_THAT([&] { event->synchronize(); }, gives_up);
    EXPECT_THAT([&] { own.stream().synchronize(); }, gives_up);
    EXPECT_THAT([&] { communicator->all_reduce(buffer.view(DType::fp32), own.stream()); },
                gives_up);
  }
  world().barrier();
}

TEST_F(Cuda, S12AStepUpdatesTheLastOfTwoToThe31PlusFiveElements) {
  constexpr Index kSize = (Index{1} << 31) + 5;
  if (ranks() > 1 || runtime().device().free_memory() < 17 * kSize)
    GTEST_SKIP() << "needs one rank, and 34 GiB on its GPU";
  ShardedAdamW optimizer(shared_world(), {{"w", Flat{{kSize}}, Flat{{kSize}}}},
                         {.adamw = {.lr = 0.25}, .bucket_size = 2 * kSize, .check_every = 0});
  optimizer.broadcast_weights();
  const float gradient = 3;
  runtime().stream().copy_now(matrix_view(optimizer.gradient(0)).address_of(kSize - 1), &gradient,
                              sizeof gradient);
  EXPECT_EQ(optimizer.step().grad_norm(), 3);
  EXPECT_THAT(
      download(runtime().stream(), matrix_view(optimizer.weight(0)).as<float>() + kSize - 2, 2),
      testing::ElementsAre(0, testing::FloatNear(-0.25F, 1e-6F)));
}

}  // namespace
}  // namespace lockstep::test
