// The caller's streams and GPUs, on real ones and in the emulation alike.

#include <array>
#include <cmath>
#include <thread>

#include "api/support.hpp"
#include "core/cuda/cuda_device.hpp"
#include "kernels/cuda/cuda_backend.hpp"

namespace lockstep::test {
namespace {

class CallersGpu : public testing::Test {
 protected:
  void SetUp() override {
    if (!on_gpu()) GTEST_SKIP() << "needs LOCKSTEP_TEST_DEVICE=cuda";
  }

  static int own_gpu() { return context().gpu().value_or(0); }

  static cuda::Owned<cudaStream_t, cudaStreamDestroy> make_stream() {
    cudaStream_t stream = nullptr;
    cuda::check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "a test");
    return cuda::Owned<cudaStream_t, cudaStreamDestroy>(stream);
  }
};

TEST_F(CallersGpu, AStepFollowsTheCallersStreamFromOneToTheNext) {
  const std::array streams{make_stream(), make_stream()};
  const Context own = Context::cuda(own_gpu());
  const World world(MPI_COMM_WORLD, {.context = own, .share_gpu = true, .notify = ignore});
  const Index size = 2 * kBlockSize;
  const Tensor w = own.upload(std::vector<float>(size, 8), {size});
  const Tensor dw = own.zeros({size});
  // With these settings a step takes 1 off each weight, and the next gradient is that weight.
  ShardedAdamW optimizer(
      world, {{"w", w, dw}},
      {.adamw = {.lr = 1, .beta1 = 0, .beta2 = 0, .weight_decay = 0}, .check_every = 0});
  std::vector<StepReport> reports;
  for (int step = 0; step < 4; ++step) {
    cudaStream_t stream = streams[step % 2].get();
    own.use_stream(stream);
    EXPECT_EQ(own.stream(), stream);
    delay(internals_of(own).stream());
    cuda::check(cudaMemcpyAsync(dw.data, w.data, bytes_of<float>(size), cudaMemcpyDefault, stream),
                "a test");
    reports.push_back(optimizer.step());
  }
  EXPECT_THAT(own.download(w), testing::Each(testing::FloatNear(4, 1e-5F)));
  for (int step = 0; step < 4; ++step)
    EXPECT_NEAR(reports[step].grad_norm() / std::sqrt(size), 8 - step, 1e-5);
}

TEST_F(CallersGpu, HostMemoryAndAnotherStreamsTensorsAreRefused) {
  std::vector<float> on_host(1);
  const Context other = Context::cuda(own_gpu());
  EXPECT_THAT([&] { ShardedAdamW(shared_world(), {{"w", tensor_of({1}), view(on_host)}}); },
              throws<DeviceError>("the gradient of w is in host memory"));
  EXPECT_THAT([&] { other.download(tensor_of({1})); }, throws<DeviceError>("another stream"));
  EXPECT_THAT([&] { Context::cpu(1).download(tensor_of({1})); }, throws<DeviceError>("GPU memory"));
}

TEST_F(CallersGpu, AnotherGpusMemoryAndStreamsAreRefusedAndItStaysCurrent) {
  const auto gpus = static_cast<int>(cuda::survey_gpus().gpus.size());
  if (gpus < 2) GTEST_SKIP() << "needs two GPUs";
  const int other_gpu = (own_gpu() + 1) % gpus;
  {
    const Context other = Context::cuda(other_gpu);
    EXPECT_THAT([&] { context().download(other.zeros({1})); },
                throws<DeviceError>(fmt::format("the memory of GPU {}", other_gpu)));
    EXPECT_THAT([&] { context().use_stream(other.stream()); },
                throws<DeviceError>("does not belong to GPU"));

    ShardedAdamW optimizer(shared_world(), {callers("w", {1}, DType::bf16)});
    optimizer.zero_gradients();
    EXPECT_FALSE(optimizer.step().skipped());
    int current = -1;
    cuda::check(cudaGetDevice(&current), "a test");
    EXPECT_EQ(current, other_gpu);
  }
  cuda::check(cudaSetDevice(own_gpu()), "a test");
}

TEST_F(CallersGpu, ANewThreadIsNotSentToGpuZero) {
  const Tensor tensor = tensor_of({1, 2});
  int current = -1;
  std::jthread([&] {
    EXPECT_EQ(values_in(tensor), (Values{1, 2}));
    cuda::check(cudaGetDevice(&current), "a test");
  }).join();
  EXPECT_EQ(current, own_gpu());
}

TEST_F(CallersGpu, ItsWayOfWaitingIsKept) {
  unsigned flags = 0;
  cuda::check(cudaSetDeviceFlags(cudaDeviceScheduleBlockingSync), "a test");
  const Context another = Context::cuda(own_gpu());
  cuda::check(cudaGetDeviceFlags(&flags), "a test");
  cuda::check(cudaSetDeviceFlags(cudaDeviceScheduleYield), "a test");
  EXPECT_EQ(flags & cudaDeviceScheduleMask, cudaDeviceScheduleBlockingSync);
}

}  // namespace
}  // namespace lockstep::test
