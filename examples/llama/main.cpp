// Trains a small Llama in bf16 on the bytes of a text, and fails unless it does better than any
// model that ignores the bytes before.
//
//   mpirun -np 2 ./llama TEXT_FILE

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <exception>
#include <fstream>
#include <iterator>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "llama.hpp"

namespace nn = lockstep::nn;
using lockstep::Index;

namespace {

constexpr Index kSteps = 200;
constexpr Index kSeqLen = 64;
constexpr Index kSequencesPerRank = 8;

std::vector<unsigned char> read_bytes(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot open " + path);
  std::vector<unsigned char> bytes(std::istreambuf_iterator<char>(file), {});
  if (std::ssize(bytes) <= kSeqLen) throw std::runtime_error(path + " is shorter than a sequence");
  return bytes;
}

double entropy_of(const std::vector<unsigned char>& text) {
  std::array<double, 256> shares{};
  for (const unsigned char byte : text) shares[byte] += 1 / static_cast<double>(text.size());
  double entropy = 0;
  for (const double share : shares) entropy -= share > 0 ? share * std::log(share) : 0;
  return entropy;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw std::runtime_error("usage: llama TEXT_FILE");
  const std::vector<unsigned char> text = read_bytes(argv[1]);

  const lockstep::World world(MPI_COMM_WORLD, {.device = lockstep::DeviceChoice::automatic});
  nn::Sequential model = make_llama(world.context(), {}, lockstep::DType::bf16);
  nn::CrossEntropy loss(world.context());
  lockstep::ShardedAdamW optimizer(
      world, model.parameters(),
      {.adamw = {.lr = 3e-3, .beta2 = 0.95, .weight_decay = 0.1},
       .max_norm = 1,
       .schedule = {.kind = lockstep::ScheduleKind::cosine, .warmup = 20, .steps = kSteps},
       .bucket_size = 1 << 15});

  std::mt19937_64 random(world.rank());
  std::uniform_int_distribution<Index> any_start(0, std::ssize(text) - kSeqLen - 1);
  float last_loss = 0;
  for (Index step = 1; step <= kSteps; ++step) {
    std::vector<std::int32_t> tokens;
    std::vector<std::int32_t> targets;
    for (Index sequence = 0; sequence < kSequencesPerRank; ++sequence) {
      const auto start = text.begin() + any_start(random);
      std::copy_n(start, kSeqLen, std::back_inserter(tokens));
      std::copy_n(start + 1, kSeqLen, std::back_inserter(targets));
    }
    loss.set_target(lockstep::view(targets, {kSequencesPerRank, kSeqLen}));
    const lockstep::Tensor logits =
        model.forward(lockstep::view(tokens, {kSequencesPerRank, kSeqLen}), nn::Mode::training);
    const lockstep::Tensor mean = loss.forward(logits, nn::Mode::training);
    model.zero_gradients();
    model.backward_and_reduce(loss.backward(optimizer.loss_scale()), optimizer);
    optimizer.step();
    if (step % 50 != 0) continue;
    last_loss = world.context().download(mean).front();
    if (world.rank() == 0) std::printf("step %d  loss %.3f\n", static_cast<int>(step), last_loss);
  }
  return last_loss < entropy_of(text) ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "llama: %s\n", error.what());
  return 1;
}
