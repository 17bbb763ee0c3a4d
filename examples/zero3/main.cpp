// A model of the program's own under ZeRO-3: no rank ever holds all of it. It is a stack of
// residual layers, x + W tanh(x), with hand-written gradients on the CPU, and each layer is one
// unit.
//
//   mpirun -np 2 ./zero3

#include <lockstep/lockstep.hpp>

#include <array>
#include <cmath>
#include <cstdio>
#include <exception>
#include <random>
#include <span>
#include <string>
#include <vector>

using lockstep::Index;
using lockstep::ParamId;

namespace {

constexpr ParamId kLayers = 8;
constexpr Index kWidth = 96;
constexpr int kMicroBatches = 16;

using Vector = std::array<float, kWidth>;

Vector forward(lockstep::ShardedAdamW& optimizer, ParamId layer, const Vector& x) {
  const auto* w = static_cast<const float*>(optimizer.acquire_weight(layer).data);
  Vector y = x;
  for (Index j = 0; j < kWidth; ++j) {
    const float hidden = std::tanh(x[j]);
    for (Index i = 0; i < kWidth; ++i) y[i] += w[j * kWidth + i] * hidden;
  }
  optimizer.release_weight(layer);
  return y;
}

Vector backward(lockstep::ShardedAdamW& optimizer, ParamId layer, const Vector& x,
                const Vector& dy) {
  const auto* w = static_cast<const float*>(optimizer.acquire_weight(layer).data);
  auto* dw = static_cast<float*>(optimizer.gradient(layer).data);  // Undefined, so write all of it.
  Vector dx = dy;
  for (Index j = 0; j < kWidth; ++j) {
    const float hidden = std::tanh(x[j]);
    for (Index i = 0; i < kWidth; ++i) {
      dw[j * kWidth + i] = hidden * dy[i];
      dx[j] += (1 - hidden * hidden) * w[j * kWidth + i] * dy[i];
    }
  }
  optimizer.release_weight(layer);
  optimizer.finish_gradient(layer);
  return dx;
}

/// Learns to halve its input. Returns the mean squared error.
float train_on(lockstep::ShardedAdamW& optimizer, const Vector& input) {
  std::vector<Vector> x{input};
  for (ParamId layer = 0; layer < kLayers; ++layer)
    x.push_back(forward(optimizer, layer, x.back()));
  Vector grad{};
  float loss = 0;
  for (Index i = 0; i < kWidth; ++i) {
    const float error = x.back()[i] - input[i] / 2;
    loss += error * error / kWidth;
    grad[i] = 2 * error / kWidth;
  }
  for (ParamId layer = kLayers - 1; layer >= 0; --layer)
    grad = backward(optimizer, layer, x[layer], grad);
  optimizer.end_micro_batch();
  return loss;
}

}  // namespace

int main() try {
  const lockstep::World world;
  std::vector<lockstep::Parameter> parameters;
  for (ParamId layer = 0; layer < kLayers; ++layer) {
    const lockstep::Flat matrix{{kWidth, kWidth}};
    parameters.push_back({.name = std::to_string(layer) + ".weight",
                          .value = matrix,
                          .grad = matrix,
                          .unit = layer});
  }
  lockstep::ShardedAdamW optimizer(
      world, parameters,
      {.adamw = {.lr = 2e-3}, .max_norm = 1, .micro_batches = kMicroBatches, .zero = 3});
  // Each rank fills only what it holds.
  optimizer.initialize([](ParamId layer, Index first, std::span<float> values) {
    for (float& value : values) value = 0.01F * std::sin(static_cast<float>(first++ * (layer + 1)));
  });

  std::mt19937 random(world.rank());
  std::normal_distribution<float> normal(0, 0.5F);
  float loss = 0;
  for (int step = 1; step <= 100; ++step) {
    // A rank may have fewer micro-batches than another, or none.
    for (int index = world.rank(); index < kMicroBatches; index += world.size()) {
      Vector input{};
      for (float& value : input) value = normal(random);
      loss = train_on(optimizer, input);
    }
    optimizer.step();
    if (world.rank() == 0 && step % 20 == 0) std::printf("step %d  loss %.4f\n", step, loss);
  }
  return loss < 0.01F ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "zero3: %s\n", error.what());
  return 1;
}
