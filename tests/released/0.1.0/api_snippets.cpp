#include <lockstep/lockstep.hpp>

#include <cstdio>
#include <vector>

using namespace lockstep;

int main() {
  const World world;                       // Starts MPI, unless the program has
  std::vector<float> w(2 * 3), dw(2 * 3), b(2), db(2);
  ShardedAdamW optimizer(world,
      {{.name = "w", .value = view(w, {2, 3}), .grad = view(dw, {2, 3})},
       {.name = "b", .value = view(b), .grad = view(db), .decay = false}},
      {.adamw = {.lr = 0.01, .weight_decay = 0.1}, .max_norm = 1});

  for (int step = 0; step < 200; ++step) {
    for (int i = 0; i < 6; ++i) dw[i] = w[i] - 1;   // Your backward, on this rank's data
    const StepReport report = optimizer.step();     // Reduce, check, clip, update, gather
    if (step % 50 == 0 && world.rank() == 0) std::printf("norm %g\n", report.grad_norm());
  }
  return w[0] > 0.5 ? 0 : 1;
}
World on_my_gpu(MPI_Comm comm, int gpu, GpuStream stream) {
  const Context context = Context::cuda(gpu);
  context.use_stream(stream);              // May be called again, between any two calls
  return World(comm, {.context = context, .timeout = 120});
}
void train_flat(const World& world, void (*backward)(const Tensor& weight, const Tensor& grad)) {
  ShardedAdamW optimizer(world,
      {{.name = "w", .value = Flat{{64, 64}, DType::bf16}, .grad = Flat{{64, 64}}}});
  const ParamId w = optimizer.id_of("w");
  optimizer.write(Quantity::master, w, std::vector<float>(64 * 64, 0.01F));

  for (int step = 0; step < 100; ++step) {
    optimizer.zero_gradients();
    for (int micro_batch = 0; micro_batch < 4; ++micro_batch) {
      backward(optimizer.weight(w), optimizer.gradient(w));
    }
    optimizer.finish_gradient(w);          // Its reduction starts here, beside further work
    optimizer.step();
  }
}
void step_by_hand(ShardedAdamW& optimizer, Index tokens, bool batch_is_bad) {
  const StepReport report =
      optimizer.step({.count = tokens, .gradient_scale = 1024, .skip = batch_is_bad});
  if (report.skipped()) {
    std::printf("%s %s\n", describe(report.skip_reason()), report.bad_tensor().c_str());
  }
}
ShardedAdamW with_groups(const World& world, std::vector<Parameter> parameters) {
  parameters.back().group = "head";
  ShardedAdamW optimizer(world, parameters,
      {.adamw = {.lr = 1e-4, .beta2 = 0.95, .eps_form = EpsilonForm::folded},
       .schedule = {.kind = ScheduleKind::cosine, .warmup = 100, .steps = 5000, .floor = 0.1},
       .loss_scaling = {.dynamic = true},
       .groups = {{.name = "head", .lr = 1e-3, .amsgrad = true}}});   // beta2 is 0.95 here too
  optimizer.set_lr(2e-4);                            // At any time; the head keeps its own
  optimizer.set({.name = "head", .weight_decay = 0});
  return optimizer;
}
std::uint64_t own_loop(const Context& context, const UpdateTensors& tensors, std::uint64_t updates) {
  const double scale = 1024;
  const GradientStatistics found = measure_gradients(context, {tensors.grad});
  const double norm = found.norm / scale;
  return adamw_update(context, {tensors}, {.lr = 3e-4},
                      {.updates = updates,
                       .gradient_scale = scale,
                       .clip_factor = found.finite && norm > 1 ? 1 / norm : 1,
                       .skip = !found.finite});
}
