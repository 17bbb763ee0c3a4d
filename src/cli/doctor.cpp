#include <algorithm>
#include <cmath>
#include <utility>

#include "cli/commands.hpp"
#include "cli/shared_options.hpp"
#include "cli/summary.hpp"
#include "core/host.hpp"
#include "doctor/bandwidths.hpp"
#include "doctor/checks.hpp"
#include "doctor/values.hpp"
#include "io/json.hpp"
#include "lockstep/version.hpp"

namespace lockstep {
namespace {

using Object = nlohmann::ordered_json;

void show_placement(const Console& console, const Runtime& runtime, const StepContext& steps) {
  console.line(fmt::format("device {}; transport: {}\n", runtime.device_choice(),
                           steps.communicator.transport()));
  const auto row = [&](const auto&... cells) {
    console.line(fmt::format("{:>4}  {:<16}  {:>7}  {}; {}", cells...));
  };
  row("rank", "host", "threads", "processor", "kernels");
  int rank = 0;
  for (const RankInfo& info : runtime.ranks())
    row(rank++, info.host, info.threads, info.processor, info.kernels);
  console.line("");
}

Object show_fast_paths(const Console& console, const Runtime& runtime) {
  Object by_dtype = Object::object();
  for (const DType dtype : doctor::kAllDTypes) {
    runtime.enable_fast_paths(dtype);
    console.line(
        fmt::format("fast paths in {}: {}", name_of(dtype), describe_fast_paths(runtime, dtype)));
    by_dtype[std::string(name_of(dtype))] = fast_paths_of(runtime, dtype);
  }
  return by_dtype;
}

/// Shows each finding at once: if the next check hangs, the last line says where. Returns them, and
/// the states of the fast paths.
std::pair<Object, Object> run_checks(const Console& console, const Runtime& runtime,
                                     const StepContext& steps, Index bytes) {
  Object findings = Object::array();
  const doctor::Report report = [&](const doctor::Finding& finding) {
    console.line(fmt::format("{:<30}{}", finding.check,
                             finding.fault.empty() ? "ok" : "FAILED " + finding.fault));
    findings.push_back(
        {{"check", finding.check}, {"passed", finding.fault.empty()}, {"fault", finding.fault}});
  };
  doctor::check_kernels(runtime.world(), runtime.backend(), false, report);
  // Before the checks of odd shapes, which a library may leave to the plain path.
  const Object fast_paths = show_fast_paths(console, runtime);
  const auto is_on = [](const FastPathStatus& path) { return !path.state.starts_with("off"); };
  const bool has_any = std::ranges::any_of(runtime.model_ops().fast_paths(DType::bf16), is_on);
  if (runtime.on_gpu() || std::ranges::max(runtime.world().all_gather(has_any ? 1 : 0)) > 0)
    doctor::check_kernels(runtime.world(), runtime.backend(), true, report);
  if (runtime.on_gpu() && runtime.kernel_options().deterministic_attention) {
    // Long enough, at the default size, for many blocks to add to each query's gradient.
    const Index seq_len = std::clamp<Index>(bytes >> 17, 64, 4096);
    doctor::check_attention_repeats(runtime.world(), runtime.backend(), seq_len, report);
  }
  doctor::check_collectives(steps, report);
  doctor::check_step(steps, report);
  return {findings, fast_paths};
}

Object run_timings(const Console& console, const StepContext& steps, Index bytes) {
  Object timings = Object::array();
  console.line(fmt::format("\n{:<20}{:>12}{:>12}{:>10}", "transfer", "array", "ms", "GB/s"));
  for (const doctor::Timing& timing : doctor::time_transfers(steps, bytes)) {
    const double rate = 1e-9 * static_cast<double>(timing.bytes) / timing.seconds;
    console.line(fmt::format("{:<20}{:>12}{:>12.3f}{:>10.1f}", timing.transfer,
                             format_bytes(timing.bytes), 1e3 * timing.seconds, rate));
    timings.push_back({{"transfer", timing.transfer},
                       {"bytes", timing.bytes},
                       {"ms", 1e3 * timing.seconds},
                       {"gb_per_s", rate}});
  }
  return timings;
}

/// What `lockstep plan --machine` reads.
Object machine_figures(const Console& console, const Runtime& runtime, const StepContext& steps,
                       const Object& transfers, Index bytes) {
  const HostGroup& world = runtime.world();
  const auto ranks = static_cast<double>(world.size());
  Object machine = {{"device", runtime.ranks().front().device},
                    {"ranks_per_host", world.host_ranks().size()}};
  for (const Object& timing : transfers) {
    const double rate = timing["gb_per_s"];
    const bool spans_hosts = std::ssize(world.host_ranks()) < world.size();
    if (timing["transfer"] == "copy") machine["memory_gbs"] = 2 * rate;
    if (timing["transfer"] == "reduce-scatter")
      machine[spans_hosts ? "network_gbs" : "link_gbs"] = rate * (ranks - 1) / ranks;
    if (timing["transfer"] == "tiny all-reduce")
      machine["latency_us"] = 1e3 * timing["ms"].get<double>() /
                              (runtime.on_gpu() ? std::ceil(std::log2(ranks)) : ranks - 1);
  }
  console.line("");
  for (const DType dtype : doctor::kAllDTypes) {
    const double rate = doctor::matmul_rate(steps, runtime.model_ops(), dtype, bytes);
    console.line(fmt::format("matmuls in {}: {:.1f} GFLOP/s a rank", name_of(dtype), 1e-9 * rate));
    machine["tflops"][std::string(name_of(dtype))] = 1e-12 * rate;
  }
  return machine;
}

}  // namespace

void run_doctor(const Invocation& call) {
  std::optional<Index> bytes;
  bool json = false;
  WorldOptions hardware{.device = DeviceChoice::automatic};
  CommandLine options("doctor",
                      "Check every kernel and collective on this hardware, and time transfers");
  options.add("--bytes", bytes, "Of the arrays that are timed (default: 64 MiB; on a GPU 512 MiB)");
  options.add_flag("--json", json, "Print the findings, and nothing else, on stdout");
  add_runtime_options(options, hardware);
  if (!call.parse(options)) return;

  call.world.run_and_sync_errors([&] {
    require(bytes.value_or(1) > 0, "--bytes must be positive, not {}", bytes.value_or(0));
  });
  Console& console = call.console;
  if (json) console.reserve_stdout();
  // First, since start-up is one of the things that can fail.
  console.line(fmt::format("lockstep {}, compiler {}, {}, {} rank(s)", LOCKSTEP_VERSION_STRING,
                           __VERSION__, mpi_library(), call.world.size()));
  hardware.tf32 = false;  // The checks' bounds are those of fp32.
  const World ranks = call.start(hardware);
  const Runtime& runtime = runtime_of(ranks);
  const bool on_gpu = runtime.on_gpu();
  const Index size = bytes.value_or(Index{on_gpu ? 512 : 64} << 20);
  call.world.run_and_sync_errors([&] {
    const auto each = static_cast<double>(size);
    runtime.require_memory({2 * each, on_gpu ? each : 0}, fmt::format("--bytes {}", size),
                           "lower --bytes");
  });

  const auto communicator = runtime.make_communicator();
  const StepContext steps = runtime.step_context(*communicator);
  show_placement(console, runtime, steps);
  const Index idle_bytes = peak_resident_bytes();
  const std::optional<Index> gpu_bytes = runtime.device().free_memory();
  const auto [checks, fast_paths] = run_checks(console, runtime, steps, size);
  const Object transfers = run_timings(console, steps, size);
  Object machine = machine_figures(console, runtime, steps, transfers, size);
  machine["idle_bytes"] = idle_bytes;
  if (gpu_bytes) machine["gpu_bytes"] = *gpu_bytes;
  const auto failures =
      std::ranges::count_if(checks, [](const Object& check) { return check["passed"] == false; });
  if (json) {
    console.result(to_text(Object{{"passed", failures == 0},
                                  {"versions", versions()},
                                  {"transport", steps.communicator.transport()},
                                  {"hardware", hardware_of(runtime)},
                                  {"fast_paths", fast_paths},
                                  {"checks", checks},
                                  {"transfers", transfers},
                                  {"machine", machine}},
                           2));
  }
  if (failures > 0)
    throw Error(fmt::format("{} of {} checks failed", failures, checks.size()), Reach::all_ranks);
}

}  // namespace lockstep
