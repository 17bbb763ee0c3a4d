// Fits y = w . x + b, in plain vectors and with hand-written gradients, on any number of ranks.
//
//   mpirun -np 2 ./own_buffers

#include <lockstep/lockstep.hpp>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <exception>
#include <random>
#include <vector>

namespace {

constexpr int kSteps = 400;
constexpr int kBatch = 32;
constexpr std::array kTrueW{1.5F, -2.0F, 0.5F, 3.0F};
constexpr float kTrueB = -1;

struct Model {
  std::vector<float> w = std::vector<float>(kTrueW.size());
  std::vector<float> dw = w;
  float b = 0;
  float db = 0;

  /// Replaces the gradients by those of the mean squared error on a fresh batch.
  void backward(std::mt19937& random) {
    std::ranges::fill(dw, 0);
    db = 0;
    for (int example = 0; example < kBatch; ++example) {
      std::array<float, kTrueW.size()> x{};
      std::ranges::generate(x, [&] { return std::normal_distribution<float>()(random); });
      float error = b - kTrueB;
      for (std::size_t i = 0; i < x.size(); ++i) error += (w[i] - kTrueW[i]) * x[i];
      for (std::size_t i = 0; i < x.size(); ++i) dw[i] += 2 * error * x[i] / kBatch;
      db += 2 * error / kBatch;
    }
  }

  float distance_from_truth() const {
    float distance = b - kTrueB;
    for (std::size_t i = 0; i < w.size(); ++i) distance = std::hypot(distance, w[i] - kTrueW[i]);
    return distance;
  }
};

}  // namespace

int main() try {
  using lockstep::view;
  const lockstep::World world;
  Model model;
  lockstep::ShardedAdamW optimizer(
      world,
      {{.name = "w", .value = view(model.w), .grad = view(model.dw)},
       {.name = "b", .value = view(&model.b, {}), .grad = view(&model.db, {})}},
      {.adamw = {.lr = 0.05, .weight_decay = 0},
       .max_norm = 1,
       .schedule = {.kind = lockstep::ScheduleKind::cosine, .steps = kSteps}});

  std::mt19937 random(world.rank());  // Each rank sees its own data.
  for (int step = 0; step < kSteps; ++step) {
    model.backward(random);
    const lockstep::StepReport report = optimizer.step();
    if (world.rank() == 0 && step % 100 == 0)
      std::printf("step %d: gradient norm %.3g\n", step, report.grad_norm());
  }

  const float distance = model.distance_from_truth();
  if (world.rank() == 0) std::printf("distance from the true weights: %.2g\n", distance);
  return distance < 1e-3F ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "own_buffers: %s\n", error.what());
  return 1;
}
