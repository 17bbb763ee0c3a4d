// Trains a perceptron on Fashion-MNIST, and fails unless it gets 87% of the test images right.
//
//   mpirun -np 2 ./fashion_mnist [FOLDER]

#include <lockstep/lockstep.hpp>

#include <algorithm>
#include <cstdio>
#include <exception>
#include <numeric>
#include <random>
#include <span>

#include "dataset.hpp"

namespace nn = lockstep::nn;

namespace {

constexpr int kClasses = 10;
constexpr int kEpochs = 4;
constexpr int kGlobalBatch = 240;

lockstep::Tensor logits_of(nn::Layer& model, const Batch& batch, nn::Mode mode) {
  return model.forward(model.context().upload(batch.pixels, {std::ssize(batch.labels), kPixels}),
                       mode);
}

double accuracy_on(const Dataset& data, nn::Layer& model) {
  Batch all;
  for (int item = 0; item < data.size(); ++item) data.append_to(all, item);
  const std::vector<float> logits =
      model.context().download(logits_of(model, all, nn::Mode::inference));
  int right = 0;
  for (std::size_t item = 0; item < all.labels.size(); ++item) {
    const auto row = std::span(logits).subspan(item * kClasses, kClasses);
    if (std::ranges::max_element(row) - row.begin() == all.labels[item]) ++right;
  }
  return static_cast<double>(right) / data.size();
}

}  // namespace

int main(int argc, char** argv) try {
  const std::string folder = argc > 1 ? argv[1] : "/usr/share/datasets/fashion-mnist";
  const Dataset training(folder + "/train");
  const Dataset test(folder + "/t10k");

  const lockstep::World world(MPI_COMM_WORLD, {.device = lockstep::DeviceChoice::automatic});
  nn::Sequential model(world.context());
  model.add<nn::Linear>(kPixels, 256, nn::Kaiming{1});
  model.add<nn::ReLU>();
  model.add<nn::Linear>(256, 128, nn::Kaiming{2});
  model.add<nn::ReLU>();
  model.add<nn::Linear>(128, kClasses, nn::Kaiming{3});
  // A sum and a count give the same step however unevenly the ranks share a batch.
  nn::CrossEntropy loss(world.context(), nn::Total::sum);
  const lockstep::Index batches = training.size() / kGlobalBatch;
  lockstep::ShardedAdamW optimizer(
      world, model.parameters(),
      {.adamw = {.lr = 3e-3},
       .max_norm = 1,
       .schedule = {
           .kind = lockstep::ScheduleKind::cosine, .warmup = 50, .steps = kEpochs * batches}});

  std::vector<int> order(training.size());
  std::iota(order.begin(), order.end(), 0);
  for (int epoch = 0; epoch < kEpochs; ++epoch) {
    std::ranges::shuffle(order, std::mt19937(epoch));  // The same on all ranks.
    for (lockstep::Index index = 0; index < batches; ++index) {
      Batch batch;
      for (int i = world.rank(); i < kGlobalBatch; i += world.size())
        training.append_to(batch, order[index * kGlobalBatch + i]);
      loss.set_target(lockstep::view(batch.labels));
      loss.forward(logits_of(model, batch, nn::Mode::training), nn::Mode::training);
      model.zero_gradients();
      model.backward(loss.backward(optimizer.loss_scale()));
      optimizer.step({.count = std::ssize(batch.labels)});
    }
  }

  const double accuracy = accuracy_on(test, model);
  if (world.rank() == 0) std::printf("test accuracy %.2f%%\n", 100 * accuracy);
  return accuracy >= 0.87 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "fashion_mnist: %s\n", error.what());
  return 1;
}
