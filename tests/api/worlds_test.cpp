// The caller's communicators, and several optimizers at once.

#include <sys/mman.h>

#include <array>
#include <cmath>
#include <utility>

#include "api/support.hpp"

namespace lockstep::test {
namespace {

TEST(Worlds, HalvesOfAJobTrainApartBesideTheWhole) {
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank() % 2, -rank(), &half);
  const World part(half, {.context = context(), .share_gpu = true, .notify = ignore});
  MPI_Comm_free(&half);  // The world has its own copy.
  EXPECT_EQ(part.size(), (ranks() + 1 - rank() % 2) / 2);

  const Index size = 3 * kBlockSize;
  ShardedAdamW local(part, {callers("w", Values(size, rank()))}, {.adamw = {.lr = 0}});
  ShardedAdamW global(shared_world(), {callers("w", Values(size))});
  double sum = 0;
  int highest = 0;
  for (int member = rank() % 2; member < ranks(); member += 2) sum += highest = member;
  EXPECT_EQ(values_in(local.weight(0)), Values(size, highest));
  for (const ShardedAdamW* optimizer : {&local, &global})
    fill(optimizer->gradient(0), Values(size, rank()));
  for (int step = 0; step <= rank() % 2; ++step)
    EXPECT_NEAR(local.step().grad_norm(), sum / part.size() * std::sqrt(size), 1e-9);
  EXPECT_NEAR(global.step().grad_norm(), (ranks() - 1) / 2.0 * std::sqrt(size), 1e-9);
}

TEST(Worlds, TwoOptimizersNeverMixTheirBuckets) {
  const Index size = 4 * kBlockSize * ranks();
  const Options options{.bucket_size = 1, .check_every = 0};
  std::array optimizers{ShardedAdamW(shared_world(), {callers("w", Values(size))}, options),
                        ShardedAdamW(shared_world(), {callers("w", Values(size))}, options)};
  for (int step = 0; step < 3; ++step) {
    for (const int which : {0, 1}) fill(optimizers[which].gradient(0), Values(size, 1 + which * 4));
    // NCCL needs one order for all of a process's collectives, even on two communicators.
    const int first = on_gpu() ? 0 : (rank() + step) % 2;
    optimizers[first].finish_gradient(0);
    optimizers[1 - first].finish_gradient(0);
    for (const int which : {step % 2, 1 - step % 2})
      EXPECT_NEAR(optimizers[which].step().grad_norm(), (1 + which * 4) * std::sqrt(size), 1e-9);
  }
}

TEST(Worlds, BadOrDifferingOptionsAreRefusedOnAllRanks) {
  const bool is_odd = rank() + 1 == ranks();
  EXPECT_THAT([] { World{MPI_COMM_NULL}; }, throws<InputError>("MPI_COMM_NULL"));
  EXPECT_THAT([&] { World(MPI_COMM_WORLD, {.threads = is_odd ? -1 : 1}); },
              throws<OptionError>("`threads`"));
  EXPECT_THAT([&] { World(MPI_COMM_WORLD, {.timeout = is_odd ? kNan : 60}); },
              throws<OptionError>("`timeout`"));
  if (ranks() == 1) return;
  EXPECT_THAT(
      [&] { World(MPI_COMM_WORLD, {.device = is_odd ? DeviceChoice::cuda : DeviceChoice::cpu}); },
      throws<MismatchError>("rank 0 has `device` cpu, and another has `device` cuda"));
}

TEST(Worlds, SaysIfMpiAllowsNoOverlap) {
  std::string notices;
  const World own(MPI_COMM_WORLD,
                  {.threads = 1, .notify = [&](const std::string& text) { notices += text; }});
  int threading = 0;
  MPI_Query_thread(&threading);
  EXPECT_EQ(notices.find("MPI_THREAD_MULTIPLE") != std::string::npos,
            ranks() > 1 && threading != MPI_THREAD_MULTIPLE);
}

TEST(Contexts, TheCpuRefusesWhatItCannotRead) {
  const Context cpu = Context::cpu(1);
  EXPECT_THAT([&] { cpu.use_stream(nullptr); }, throws<DeviceError>("CUDA stream"));
  EXPECT_THAT([] { Context::cuda(99); }, throws<DeviceError>("there is no GPU"));

  // To the host, a GPU's memory looks like the closed half.
  constexpr Index kHalf = 65536;
  auto* pages =
      static_cast<float*>(mmap(nullptr, 2 * kHalf, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  mprotect(pages + kHalf / 4, kHalf, PROT_NONE);
  EXPECT_EQ(cpu.download(view(pages, {kHalf / 4})).back(), 0);
  EXPECT_THAT([&] { cpu.download(view(pages, {kHalf / 4 + 1})); },
              throws<TensorError>("undersized"));
  EXPECT_THAT([&] { cpu.download(view(pages + kHalf / 4, {1})); },
              throws<DeviceError>("needed on the CPU"));
  munmap(pages, 2 * kHalf);
}

TEST(Contexts, ViewsKnowTheirContainersLengthAndConstness) {
  const Context cpu = Context::cpu(1);
  std::vector<float> vector(5);
  float array[5] = {};  // NOLINT(*-avoid-c-arrays)
  EXPECT_THAT(([&] { cpu.download(view(vector, {2, 3})); }),
              throws<TensorError>("needs 6 elements, and there is room for 5"));
  const Tensor of_array = view(array, {2, 3});
  EXPECT_THAT([&] { cpu.download(of_array); }, throws<TensorError>("room for 5"));
  EXPECT_THAT([&] { cpu.write(view(std::as_const(vector)), vector); },
              throws<TensorError>("read-only"));
  EXPECT_THAT([&] { cpu.upload(vector, {4}); }, throws<MismatchError>("5 values"));
  EXPECT_EQ(view(std::span(vector).first(3)).shape, Shape{3});
}

TEST(Contexts, RecycleMemoryOnlyOnceItIsLetGo) {
  const Tensor held = context().empty({1000});
  const void* freed = context().empty({1000}).data;
  EXPECT_NE(freed, held.data);
  EXPECT_EQ(context().empty({999}).data, freed);
}

}  // namespace
}  // namespace lockstep::test
