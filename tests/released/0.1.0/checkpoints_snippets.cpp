#include <lockstep/lockstep.hpp>

#include <cstdio>
#include <vector>

using namespace lockstep;

int main() {
  const World world;
  std::vector<float> w(1000), dw(1000);
  ShardedAdamW optimizer(world, {{.name = "w", .value = view(w), .grad = view(dw)}},
      {.adamw = {.lr = 0.01}, .reduction = Reduction::ordered, .micro_batches = 12});

  Checkpoints checkpoints(world, "checkpoints");
  Index step = 0;
  if (const auto resumed = checkpoints.resume(optimizer)) {
    step = resumed->step;                            // resumed->extra has your bytes
    for (const std::string& change : resumed->changes) std::puts(change.c_str());
  }
  while (step < 200) {
    for (Index j = world.rank(); j < 12; j += world.size()) {
      for (int i = 0; i < 1000; ++i) dw[i] = w[i] - 1;   // Your backward, on micro-batch j alone
      optimizer.end_micro_batch();
    }
    optimizer.step();
    if (++step % 100 == 0) checkpoints.save(optimizer, step, "a few bytes of your own");
  }
  return w[0] > 0.5 ? 0 : 1;
}
