#include <algorithm>
#include <limits>

#include "cli/commands.hpp"
#include "cli/shared_options.hpp"
#include "core/random.hpp"
#include "core/stopwatch.hpp"
#include "io/json.hpp"
#include "optim/sharded_adamw.hpp"

namespace lockstep {
namespace {

constexpr double kLossScale = 1024;

struct BenchSettings {
  Index params = 32'768'000;
  Index tensors = 64;
  Index steps = 20;
  // The norm of the random gradients is far above the limit. The first step, which is not timed,
  // goes through the reference check.
  StepOptions step{.adamw = {.max_norm = 1e-3, .loss_scaling = {.initial = kLossScale}},
                   .check_every = std::numeric_limits<Index>::max()};
};

std::vector<ParamSpec> plan_tensors(const BenchSettings& settings, const Runtime& runtime) {
  constexpr Index kMostParams = Index{1} << 50;
  constexpr Index kMostTensors = Index{1} << 20;
  require(settings.params > 0 && settings.params <= kMostParams,
          "--params must be from 1 to 2^50, not {}", settings.params);
  require(settings.tensors > 0 && settings.tensors <= kMostTensors,
          "--tensors must be from 1 to 2^20, not {}", settings.tensors);
  require(settings.steps > 0, "--steps must be positive, not {}", settings.steps);
  validate(settings.step);

  std::vector<ParamSpec> tensors;
  const Index size = ceil_div(settings.params, settings.tensors);
  tensors.reserve(settings.tensors);
  for (Index index = 0; index < ceil_div(settings.params, size); ++index) {
    tensors.push_back({.name = fmt::format("tensor.{}", index),
                       .shape = {piece_of({0, settings.params}, size, index).size()}});
  }
  const ParamLayout layout(tensors, runtime.world().size(), settings.step.bucket_elements);
  const auto with_a_tensor = [size](Index bytes) {
    return static_cast<double>(bytes + bytes_of<float>(size));
  };
  runtime.require_memory(
      {.device_bytes = with_a_tensor(ShardedAdamW::state_bytes(layout, settings.step)),
       .host_bytes = with_a_tensor(ReferenceCheck::snapshot_bytes(layout, settings.step))},
      fmt::format("--params {}", settings.params), "lower --params");
  return tensors;
}

std::vector<float> normal_values(Index count, const Random& random, double deviation) {
  std::vector<float> values(count);
  random.fill_normal(values, deviation);
  return values;
}

/// The slowest rank's time for each step, in milliseconds, sorted.
std::vector<double> time_steps(const Runtime& runtime, ShardedAdamW& optimizer, Index steps) {
  constexpr Index kWarmUpSteps = 3;
  const StepContext context = runtime.step_context();
  const ParamLayout& layout = optimizer.layout();
  const Index longest = layout.elements_of(0).size();
  const DeviceArray<float> noise(
      context.device, context.stream,
      normal_values(longest, Random(1).fork(context.world.rank()), kLossScale));

  std::vector<double> times;
  for (Index step = -kWarmUpSteps; step < steps; ++step) {
    // Reduction is in place, so the gradients are written anew each time, off the clock.
    for (ParamId id = 0; id < layout.tensor_count(); ++id) {
      const TensorView gradient = optimizer.gradient(id).view;
      context.ops.convert(flat_view(noise.data(), DType::fp32, gradient.size()), gradient,
                          context.stream);
    }
    context.stream.synchronize();
    context.world.barrier();
    const Stopwatch clock;
    const StepReport report = optimizer.step();
    context.stream.synchronize();
    const double slowest = std::ranges::max(context.world.all_gather(1e3 * clock.seconds()));

    const StepResult result = report.get();
    if (result.skipped() || result.clip_factor >= 1) {
      throw Error("a benchmark step was skipped or not clipped", Reach::all_ranks);
    }
    if (step >= 0) times.push_back(slowest);
  }
  std::ranges::sort(times);
  return times;
}

}  // namespace

void run_bench_step(const Invocation& call) {
  BenchSettings settings;
  StepOptions& step = settings.step;
  RuntimeOptions hardware;
  std::optional<Index> bucket_size;
  bool no_check = false;
  bool json = false;
  CommandLine options("bench step",
                      "Time the whole step, from reduction to gather, with clipping active");
  options.add("--params", settings.params, "Parameters");
  options.add("--tensors", settings.tensors, "Tensors to split them into");
  options.add("--steps", settings.steps, "Steps to time");
  options.add_flag("--no-check", no_check, "Leave out the reference check of the first step");
  options.add_flag("--json", json, "Print the result as JSON");
  add_precision_options(options, step.weight_dtype, step.gradient_dtype);
  add_sharding_options(options, step.reduction, step.sharded, bucket_size);
  add_runtime_options(options, hardware);
  if (!call.parse(options)) return;

  const Runtime runtime(call.world, hardware, call.console.notifier());
  step.bucket_elements = bucket_size.value_or(runtime.backend().sizes.bucket_elements);
  if (no_check) step.check_every = 0;
  const auto tensors = call.world.together([&] { return plan_tensors(settings, runtime); });
  ShardedAdamW optimizer(runtime.step_context(), tensors, step);
  optimizer.load_weights(
      [&](ParamId id) { return normal_values(tensors[id].size(), Random(0).fork(id), 0.02); });
  const std::vector<double> times = time_steps(runtime, optimizer, settings.steps);

  const double median = (times[times.size() / 2] + times[(times.size() - 1) / 2]) / 2;
  const double ns_per_param = 1e6 * median / static_cast<double>(settings.params);
  if (!json) {
    return call.console.result(fmt::format(
        "{} parameters: median {:.2f} ms ({:.2f} to {:.2f}), {:.2f} ns per parameter\n",
        with_commas(settings.params), median, times.front(), times.back(), ns_per_param));
  }
  call.console.result(
      to_text(nlohmann::ordered_json{{"params", settings.params},
                                     {"median_ms", median},
                                     {"min_ms", times.front()},
                                     {"max_ms", times.back()},
                                     {"ns_per_param", ns_per_param},
                                     {"steps", settings.steps},
                                     {"ranks", call.world.size()},
                                     {"threads", runtime.ranks().front().threads},
                                     {"device", runtime.ranks().front().device},
                                     {"dtype", spelling_of(step.weight_dtype, kDTypes)},
                                     {"grad_dtype", spelling_of(step.gradient_dtype, kDTypes)},
                                     {"reduce", spelling_of(step.reduction, kReductions)},
                                     {"zero", step.sharded ? 1 : 0},
                                     {"transport", runtime.communicator().transport()}}));
}

}  // namespace lockstep
