// Trains a small network in fp16 from a loss scale that is far too high, and later meets a batch
// that overflows on one rank. All ranks skip those steps together, and the run recovers.
//
//   mpirun -np 2 ./fp16_overflow

#include <lockstep/lockstep.hpp>

#include <cstdio>
#include <exception>
#include <random>
#include <vector>

namespace nn = lockstep::nn;

int main() try {
  constexpr int kSteps = 400;
  constexpr int kWildStep = 200;
  constexpr int kBatch = 64;
  constexpr auto kHalf = lockstep::DType::fp16;

  const lockstep::World world(MPI_COMM_WORLD, {.device = lockstep::DeviceChoice::automatic});
  const lockstep::Context& context = world.context();
  nn::Sequential model(context);
  model.add<nn::Linear>(1, 32, nn::Kaiming{1}, kHalf);
  model.add<nn::ReLU>();
  model.add<nn::Linear>(32, 1, nn::Kaiming{2}, kHalf);
  nn::MeanSquaredError loss(context);
  lockstep::ShardedAdamW optimizer(
      world, model.parameters(),
      {.adamw = {.lr = 0.01}, .max_norm = 1, .loss_scaling = {.initial = 0x1p24, .dynamic = true}});

  std::mt19937 random(world.rank());
  std::vector<float> x(kBatch);
  std::vector<float> y(kBatch);
  lockstep::Tensor error;
  bool skipped_wild_step = false;
  for (int step = 0; step < kSteps; ++step) {
    for (int i = 0; i < kBatch; ++i) {
      x[i] = std::uniform_real_distribution<float>(-1, 1)(random);
      y[i] = x[i] * x[i];
    }
    if (step == kWildStep && world.rank() == world.size() - 1) y[0] = 1e6;

    loss.set_target(context.upload(y, {kBatch, 1}));
    const lockstep::Tensor prediction =
        model.forward(context.upload(x, {kBatch, 1}, kHalf), nn::Mode::training);
    error = loss.forward(prediction, nn::Mode::training);
    model.zero_gradients();
    model.backward(loss.backward(optimizer.loss_scale()));
    const lockstep::StepReport report = optimizer.step();

    if (step == kWildStep) skipped_wild_step = report.skipped();
    if (report.skipped() && world.rank() == 0) {
      std::printf("step %d skipped at loss scale %.0f: %s in %s\n", step, report.loss_scale(),
                  describe(report.skip_reason()), report.bad_tensor().c_str());
    }
  }

  const float last_error = context.download(error).front();
  if (world.rank() == 0) std::printf("last loss %.2g\n", last_error);
  return skipped_wild_step && last_error < 1e-3F ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "fp16_overflow: %s\n", error.what());
  return 1;
}
