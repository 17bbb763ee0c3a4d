// ThreadSanitizer must see each kind of race that it is there to find.

#include "cuda_on_host/device_language.hpp"

#include <gtest/gtest.h>

#include <string_view>

#include "kernels/cuda/launch.cuh"
#include "kernels/each_target.hpp"

namespace lockstep::test {
namespace {

enum class Planted : std::uint8_t { nothing, missing_barrier, race_between_blocks };

/// Both faults leave every value as it would be without them, so no comparison could find them.
__global__ void pass_round_kernel(float* values, Planted planted) {
  __shared__ std::array<float, cuda::kThreads> ring;
  ring[threadIdx.x] = 1;
  __syncthreads();
  const float next = ring[(threadIdx.x + 1) % cuda::kThreads];
  if (planted != Planted::missing_barrier) __syncthreads();
  ring[threadIdx.x] = next;
  values[cuda::thread_in_grid()] = ring[threadIdx.x];
  if (planted == Planted::race_between_blocks && threadIdx.x == 0) values[0] = 1;
}

void pass_round(Planted planted) {
  constexpr Index kBlocks = 2;
  Trial trial = new_trial();
  const TensorView values = trial.blank(DType::fp32, kBlocks, cuda::kThreads);
  cuda::launch<pass_round_kernel>(cuda::CudaStream::of(stream()), kBlocks, cuda::kThreads,
                                  values.as<float>(), planted);
  EXPECT_EQ(trial.read(values), Values(values.size(), 1));
}

TEST(PlantedRaceDeathTest, IsFoundWhereASoundKernelPasses) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const bool between_blocks =
      std::string_view(emulation::text_setting("LOCKSTEP_RACES", "")) == "blocks";
  pass_round(Planted::nothing);
  EXPECT_DEATH(pass_round(between_blocks ? Planted::race_between_blocks : Planted::missing_barrier),
               "ThreadSanitizer: data race.*pass_round_kernel");
}

}  // namespace
}  // namespace lockstep::test
