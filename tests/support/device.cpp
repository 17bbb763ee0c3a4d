#include "support/device.hpp"

#include <chrono>
#include <cstdlib>
#include <string>
#include <string_view>
#include <thread>

#include "core/cpu/cpu_stream.hpp"

#ifdef LOCKSTEP_HAS_CUDA
#include "core/cuda/cuda_device.hpp"
#endif

namespace lockstep::test {

bool on_gpu() {
  const char* device = std::getenv("LOCKSTEP_TEST_DEVICE");  // NOLINT(concurrency-mt-unsafe)
  return device != nullptr && std::string_view(device) == "cuda";
}

int zero_under_test() {
  const char* stage = std::getenv("LOCKSTEP_TEST_ZERO");  // NOLINT(concurrency-mt-unsafe)
  return stage != nullptr ? std::stoi(stage) : 1;
}

void delay(Stream& stream) {
  constexpr auto kSleep = [](void* /*nothing*/ = nullptr) {
    std::this_thread::sleep_for(std::chrono::milliseconds(3));
  };
#ifdef LOCKSTEP_HAS_CUDA
  if (on_gpu())
    return cuda::check(cudaLaunchHostFunc(cuda::CudaStream::of(stream).handle(), kSleep, nullptr),
                       "a delay");
#endif
  CpuStream::launch(stream, kSleep);
}

}  // namespace lockstep::test
