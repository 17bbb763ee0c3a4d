#include <algorithm>
#include <limits>

#include "cli/commands.hpp"
#include "cli/shared_options.hpp"
#include "core/host.hpp"
#include "core/random.hpp"
#include "core/stopwatch.hpp"
#include "io/json.hpp"
#include "lockstep/sharded_adamw.hpp"
#include "runtime/optimizer_plan.hpp"

namespace lockstep {
namespace {

constexpr double kLossScale = 1024;
constexpr Choices<bool, 2> kOwners{{{"library", false}, {"caller", true}}};

struct BenchSettings {
  Index params = 32'768'000;
  Index tensors = 64;
  Index steps = 20;
  DType dtype = DType::fp32;
  DType grad_dtype = DType::fp32;
  bool callers_buffers = false;
  // The norm of the random gradients is far above the limit. The first step, which is not timed,
  // goes through the reference check.
  Options options{.max_norm = 1e-3,
                  .loss_scaling = {.initial = kLossScale},
                  .check_every = std::numeric_limits<Index>::max(),
                  .compare_every = 0,
                  .share_weights = true};
};

std::vector<Parameter> plan_parameters(const BenchSettings& settings, const Runtime& runtime) {
  constexpr Index kMostParams = Index{1} << 50;
  constexpr Index kMostTensors = Index{1} << 20;
  require(settings.params > 0 && settings.params <= kMostParams,
          "--params must be from 1 to 2^50, not {}", settings.params);
  require(settings.tensors > 0 && settings.tensors <= kMostTensors,
          "--tensors must be from 1 to 2^20, not {}", settings.tensors);
  require(settings.steps > 0, "--steps must be positive, not {}", settings.steps);

  std::vector<Parameter> parameters;
  const Index size = ceil_div(settings.params, settings.tensors);
  parameters.reserve(settings.tensors);
  for (Index index = 0; index < ceil_div(settings.params, size); ++index) {
    const Shape shape{piece_of({0, settings.params}, size, index).size()};
    parameters.push_back({fmt::format("tensor.{}", index), Flat{shape, settings.dtype},
                          Flat{shape, settings.grad_dtype}});
  }
  MemoryNeed need =
      memory_need(plan_layout(runtime, parameters, settings.options), settings.options);
  need.device_bytes += static_cast<double>(bytes_of<float>(size));
  need.host_bytes += static_cast<double>(bytes_of<float>(size));
  runtime.require_memory(need, fmt::format("--params {}", settings.params), "lower --params");
  if (!settings.callers_buffers) return parameters;

  for (Parameter& parameter : parameters) {
    const Shape shape = std::get<Flat>(parameter.value).shape;
    parameter.value = runtime.context().zeros(shape, settings.dtype);
    parameter.grad = runtime.context().zeros(shape, settings.grad_dtype);
  }
  return parameters;
}

Tensor normal_values(const Context& context, const Shape& shape, const Random& random,
                     double deviation) {
  std::vector<float> values(element_count(shape));
  random.fill_normal(values, deviation);
  return context.upload(values, shape);
}

/// The slowest rank's time for each step, in milliseconds, sorted.
std::vector<double> time_steps(const Runtime& runtime, ShardedAdamW& optimizer, Index tensors,
                               Index steps, bool is_ordered) {
  constexpr Index kWarmUpSteps = 3;
  const Context& context = runtime.context();
  const HostGroup& world = runtime.world();
  // The first tensor is the longest.
  const Tensor noise =
      normal_values(context, optimizer.weight(0).shape, Random(1).fork(world.rank()), kLossScale);
  const auto fill_with_noise = [&](const Tensor& tensor) {
    const TensorView to = matrix_view(tensor);
    internals_of(context).optimizer_ops().convert(flat_view(noise.data, DType::fp32, to.size()), to,
                                                  runtime.stream());
  };
  for (ParamId id = 0; id < tensors && world.is_root(); ++id) fill_with_noise(optimizer.weight(id));
  optimizer.broadcast_weights();

  std::vector<double> times;
  for (Index step = -kWarmUpSteps; step < steps; ++step) {
    // Reduction is in place, so the gradients are written anew each time, off the clock.
    for (ParamId id = 0; id < tensors; ++id) fill_with_noise(optimizer.gradient(id));
    context.synchronize();
    world.barrier();
    const Stopwatch clock;
    if (is_ordered) optimizer.end_micro_batch();
    const StepReport report = optimizer.step();
    context.synchronize();
    const double slowest = std::ranges::max(world.all_gather(1e3 * clock.seconds()));

    if (report.skipped() || report.clip_factor() >= 1) {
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
  Options& step = settings.options;
  WorldOptions hardware{.device = DeviceChoice::automatic};
  bool no_check = false;
  bool json = false;
  CommandLine options("bench step",
                      "Time the whole step, from reduction to all-gather, with clipping active");
  options.add("--params", settings.params, "Parameters");
  options.add("--tensors", settings.tensors, "Tensors to split them into");
  options.add_count("--steps", settings.steps, "Steps to time");
  options.add("--buffers", settings.callers_buffers, kOwners,
              "Whose memory holds the weights and gradients");
  options.add_flag("--no-check", no_check, "Leave out the reference check of the first step");
  options.add_flag("--json", json, "Print the result as JSON");
  add_precision_options(options, settings.dtype, settings.grad_dtype, step.moment_dtype);
  // The later stages reduce during backward, and so have no step of their own to time.
  constexpr Choices<bool, 2> kStages{{{"0", false}, {"1", true}}};
  add_sharding_options(options, step.reduction, step.sharded, kStages, step.bucket_size);
  add_runtime_options(options, hardware);
  if (!call.parse(options)) return;

  const World ranks = call.start(hardware);
  const Runtime& runtime = runtime_of(ranks);
  if (no_check) step.check_every = 0;
  if (step.reduction == Reduction::ordered) step.micro_batches = ranks.size();
  const auto parameters =
      call.world.run_and_sync_errors([&] { return plan_parameters(settings, runtime); });
  ShardedAdamW optimizer(ranks, parameters, step);
  const std::vector<double> times = time_steps(runtime, optimizer, std::ssize(parameters),
                                               settings.steps, step.micro_batches > 0);

  const Index peak = std::ranges::max(call.world.all_gather(peak_resident_bytes()));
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
                                     {"peak_rss_bytes", peak},
                                     {"steps", settings.steps},
                                     {"tensors", parameters.size()},
                                     {"buffers", spelling_of(settings.callers_buffers, kOwners)},
                                     {"ranks", call.world.size()},
                                     {"threads", runtime.ranks().front().threads},
                                     {"device", runtime.ranks().front().device},
                                     {"dtype", spelling_of(settings.dtype, kDTypes)},
                                     {"grad_dtype", spelling_of(settings.grad_dtype, kDTypes)},
                                     {"moment_dtype", spelling_of(step.moment_dtype, kDTypes)},
                                     {"reduce", spelling_of(step.reduction, kReductions)},
                                     {"zero", step.sharded ? 1 : 0},
                                     {"transport", optimizer.diagnostics().transport}}));
}

}  // namespace lockstep
