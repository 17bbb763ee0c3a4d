#include <lockstep/lockstep.hpp>
#include <vector>

int main() {
  const lockstep::World world;                   // The ranks of mpirun, or this process alone
  std::vector<float> w(1000), dw(1000);          // Your memory, on the CPU or a GPU
  lockstep::ShardedAdamW optimizer(world,
      {{.name = "w", .value = lockstep::view(w), .grad = lockstep::view(dw)}},
      {.adamw = {.lr = 0.01}, .max_norm = 1});

  for (int step = 0; step < 200; ++step) {
    for (int i = 0; i < 1000; ++i) dw[i] = w[i] - 1;   // Your backward, on this rank's data
    optimizer.step();                                  // Reduce, check, clip, update, gather
  }
  return w[0] > 0.5 ? 0 : 1;
}
