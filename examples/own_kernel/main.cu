// Fits y = w . x on GPUs, with the program's own memory, kernel and stream. The host never waits
// for the GPU in a steady step.
//
//   mpirun -np 8 --bind-to none ./own_kernel

#include <cuda_runtime.h>

#include <lockstep/lockstep.hpp>

#include <cmath>
#include <cstdio>
#include <exception>
#include <memory>
#include <random>
#include <stdexcept>
#include <vector>

namespace {

constexpr int kSteps = 300;
constexpr int kRows = 64;
constexpr int kFeatures = 8;

/// A thread finds the mean squared error's gradient for one weight.
__global__ void gradient_kernel(const float* x, const float* y, const float* w, float* dw) {
  float sum = 0;
  for (int row = 0; row < kRows; ++row, x += kFeatures) {
    float error = -y[row];
    for (int i = 0; i < kFeatures; ++i) error += w[i] * x[i];
    sum += 2 * error * x[threadIdx.x];
  }
  dw[threadIdx.x] = sum / kRows;
}

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

using Stream = std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)>;
using Floats = std::unique_ptr<float, decltype(&cudaFree)>;

Stream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return {stream, cudaStreamDestroy};
}

Floats to_gpu(const std::vector<float>& values, cudaStream_t stream) {
  float* data = nullptr;
  check(cudaMalloc(&data, values.size() * sizeof(float)));
  Floats owner(data, cudaFree);
  check(cudaMemcpyAsync(data, values.data(), values.size() * sizeof(float), cudaMemcpyDefault,
                        stream));
  check(cudaStreamSynchronize(stream));  // The copy may read `values` until then.
  return owner;
}

float true_weight(int feature) { return static_cast<float>(feature) / 4 - 1; }

}  // namespace

int main() try {
  // First, since it chooses this rank's GPU.
  const lockstep::World world(MPI_COMM_WORLD, {.device = lockstep::DeviceChoice::cuda});
  const Stream stream = make_stream();
  world.context().use_stream(stream.get());

  std::mt19937 random(world.rank());  // Each rank has its own data.
  std::vector<float> inputs;
  std::vector<float> outputs(kRows);
  for (float& output : outputs) {
    for (int i = 0; i < kFeatures; ++i)
      output += true_weight(i) * inputs.emplace_back(std::normal_distribution<float>()(random));
  }
  const Floats x = to_gpu(inputs, stream.get());
  const Floats y = to_gpu(outputs, stream.get());
  const Floats w = to_gpu(std::vector<float>(kFeatures), stream.get());
  const Floats dw = to_gpu(std::vector<float>(kFeatures), stream.get());

  const lockstep::Tensor weights = lockstep::view(w.get(), {kFeatures});
  lockstep::ShardedAdamW optimizer(
      world, {{.name = "w", .value = weights, .grad = lockstep::view(dw.get(), {kFeatures})}},
      {.adamw = {.lr = 0.05, .weight_decay = 0}, .max_norm = 1});

  cudaLaunchConfig_t launch{};
  launch.gridDim = 1;
  launch.blockDim = kFeatures;
  launch.stream = stream.get();
  for (int step = 0; step < kSteps; ++step) {
    check(cudaLaunchKernelEx(&launch, gradient_kernel, x.get(), y.get(), w.get(), dw.get()));
    optimizer.step();
  }

  const std::vector<float> found = world.context().download(weights);
  float distance = 0;
  for (int i = 0; i < kFeatures; ++i) distance = std::hypot(distance, found[i] - true_weight(i));
  if (world.rank() == 0) std::printf("distance from the true weights: %.2g\n", distance);
  return distance < 1e-3F ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "own_kernel: %s\n", error.what());
  return 1;
}
