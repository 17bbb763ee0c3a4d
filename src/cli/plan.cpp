#include <algorithm>
#include <cmath>
#include <locale>

#include "cli/commands.hpp"
#include "cli/plan_output.hpp"
#include "cli/shared_options.hpp"
#include "cli/tuning_options.hpp"
#include "study/gpu_sheets.hpp"
#include "study/prediction.hpp"
#include "study/run_log.hpp"
#include "train/inputs.hpp"
#include "train/model_lookup.hpp"

namespace lockstep {
namespace {

/// As the user gives them. Each overrides what the file says.
struct MachineOptions {
  std::string gpu;
  std::string file;
  DeviceChoice device = DeviceChoice::automatic;
  std::optional<double> tflops, memory_gbs, link_gbs, network_gbs, latency_us;
  std::optional<Index> ranks_per_host;
};

std::string gpu_names() {
  std::string names;
  for (const GpuSheet& sheet : kGpuSheets)
    names.append(names.empty() ? "" : "|").append(sheet.name);
  return names;
}

void add_machine_options(CommandLine& options, MachineOptions& m) {
  options.section("The machine, per rank");
  options.add("--gpu", m.gpu,
              gpu_names() + ", by its data sheet; the stage and recomputation are then chosen");
  options.add_path("--machine", m.file, "What `lockstep doctor --json` printed there");
  options.add("--device", m.device, kDevices, "auto is the file's, or else the CPU");
  options.add("--tflops", m.tflops, "Of large matmuls");
  options.add("--memory-gbs", m.memory_gbs, "Read plus written, in a copy");
  options.add("--link-gbs", m.link_gbs, "Sent within a host");
  options.add("--network-gbs", m.network_gbs, "Sent between hosts (default: the same)");
  options.add("--latency-us", m.latency_us, "Of a tiny collective between two ranks (default: 10)");
  options.add("--ranks-per-host", m.ranks_per_host, "(default: the file's, or else 8)");
}

/// In the form of a file's.
Json figures_of_gpu(const std::string& name, DType dtype) {
  const auto* sheet = std::ranges::find_if(kGpuSheets, [&](const GpuSheet& each) {
    return std::ranges::equal(each.name, name, {}, {}, [](char letter) {
      return std::tolower(letter, std::locale::classic());
    });
  });
  require(sheet != kGpuSheets.end(), "--gpu takes {}, not '{}'", gpu_names(), name);
  const Machine machine = sheet->machine(dtype);
  return {{"device", "cuda"},
          {"tflops", {{spelling_of(dtype, kDTypes), machine.flops / 1e12}}},
          {"memory_gbs", machine.memory_rate / 1e9},
          {"link_gbs", machine.link_rate / 1e9},
          {"network_gbs", machine.network_rate / 1e9},
          {"gpu_bytes", machine.gpu_bytes}};
}

Machine machine_of(const MachineOptions& given, DType dtype) {
  require(given.gpu.empty() || given.file.empty(), "give --gpu or --machine, and not both");
  Json measured = given.gpu.empty() ? Json::object() : figures_of_gpu(given.gpu, dtype);
  if (!given.file.empty()) {
    const Json report =
        for_option("--machine", [&] { return read_json_object(given.file, {64 << 20, 1 << 22}); });
    require(report.contains("machine") && report["machine"].is_object(),
            "--machine: {} is not from `lockstep doctor --json`", given.file);
    measured = report["machine"];
  }
  const auto figure = [&](const char* option, std::optional<double> value, double in_file) {
    require(!value || (*value > 0 && std::isfinite(*value)), "{} must be positive and finite",
            option);
    return value.value_or(in_file > 0 ? in_file : 0);
  };
  const auto listed = [&](const char* name) { return number_in(measured, name); };
  const double link = figure("--link-gbs", given.link_gbs, listed("link_gbs"));
  const double network = figure("--network-gbs", given.network_gbs, listed("network_gbs"));
  const double in_file = listed("ranks_per_host");
  const Index ranks_per_host = given.ranks_per_host.value_or(
      in_file >= 1 && in_file < 1e6 ? std::llround(in_file) : Machine().ranks_per_host);
  require(ranks_per_host > 0, "--ranks-per-host must be positive, not {}", ranks_per_host);
  constexpr double kUsualLatency = 10;
  constexpr double kUsualIdleBytes = 24 << 20;
  return {.is_gpu = given.device == DeviceChoice::automatic
                        ? measured.value("device", Json()) == "cuda"
                        : given.device == DeviceChoice::cuda,
          .flops = 1e12 * figure("--tflops", given.tflops,
                                 number_in(measured.value("tflops", Json()),
                                           spelling_of(dtype, kDTypes).c_str())),
          .memory_rate = 1e9 * figure("--memory-gbs", given.memory_gbs, listed("memory_gbs")),
          .link_rate = 1e9 * (link > 0 ? link : network),
          .network_rate = 1e9 * (network > 0 ? network : link),
          .latency =
              1e-6 * figure("--latency-us", given.latency_us,
                            measured.contains("latency_us") ? listed("latency_us") : kUsualLatency),
          .ranks_per_host = ranks_per_host,
          .idle_bytes = listed("idle_bytes") > 0 ? listed("idle_bytes") : kUsualIdleBytes,
          .gpu_bytes = given.device == DeviceChoice::cpu ? 0 : listed("gpu_bytes"),
          .has_port_per_rank = !given.gpu.empty() && !given.network_gbs};
}

}  // namespace

void run_plan(const LoneInvocation& call) {
  constexpr Index kMostRanks = Index{1} << 20;
  TrainSettings settings;
  MachineOptions given;
  std::vector<Index> ranks{1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096};
  std::optional<Index> global_batch;
  Index batch_per_rank = settings.global_batch;
  std::optional<Index> tokens;
  bool json = false;
  CommandLine options("plan", "Predict a rank's memory and the time of a step, without running it");
  options.add_path("--model", settings.model, "As for train");
  add_size_options(options, settings.size);
  options.add_count("--tokens", tokens, "Of the whole run, for its days and GPU-hours");
  options.add("--ranks", ranks, "Rank counts");
  options.add("--global-batch", global_batch,
              "Sequences per step, over all ranks (default with --gpu: 4M tokens)");
  options.add("--batch-per-rank", batch_per_rank, "Or else so many for each rank");
  options.add_count("--seq-len", settings.seq_len, "Tokens per sequence");
  options.add("--micro-batch", settings.micro_batch, "Sequences per micro-batch");
  options.add_count("--check-every", settings.check_every,
                    "0 leaves out the reference check's memory");
  options.add_flag("--check-all", settings.check_all, "As for train");
  options.add_flag("--recompute", settings.recompute, "As for train");
  options.add_flag("--recompute-light", settings.recompute_light, "As for train");
  options.add_flag("--no-overlap", settings.no_overlap, "As for train");
  options.add_flag("--json", json, "Print the prediction as JSON");
  TuningOptions tuning;
  tuning.add_to(options);
  add_precision_options(options, settings.dtype, settings.grad_dtype, settings.moment_dtype);
  add_zero_options(options, settings);
  add_machine_options(options, given);
  if (!call.parse(options)) return;

  settings.tuning = tuning.parsed();
  const ModelSource source = inspect_model(model_request(settings));
  const auto lacks = [typed = options.given(), has_gpu = !given.gpu.empty()](auto... names) {
    return has_gpu && (!typed.contains(names) && ...);
  };
  const OpenChoices open{lacks("--zero", "--shard-ranks"),
                         lacks("--recompute", "--recompute-light")};
  if (lacks("--dtype")) settings.dtype = DType::bf16;
  constexpr Index kUsualBatchTokens = Index{1} << 22;
  if (lacks("--global-batch", "--batch-per-rank"))
    global_batch = ceil_div(kUsualBatchTokens, choose_seq_len(settings.seq_len, source.config()));
  require(tokens.value_or(1) > 0, "--tokens must be positive, not {}", tokens.value_or(0));
  const Machine machine = machine_of(given, settings.dtype);
  require(batch_per_rank > 0 && batch_per_rank <= kMostRanks,
          "--batch-per-rank must be from 1 to 2^20, not {}", batch_per_rank);
  const Index seq_len = choose_seq_len(settings.seq_len, source.config());
  PlanOutput output{{}, tokens, !given.gpu.empty(), settings.dtype, seq_len};
  for (const Index count : ranks) {
    require(count > 0 && count <= kMostRanks, "--ranks must be from 1 to 2^20, not {}", count);
    settings.global_batch = global_batch.value_or(batch_per_rank * count);
    // A job that is smaller than a group is one group.
    TrainSettings run = settings;
    if (count < run.shard_ranks) run.shard_ranks = 0;
    output.rows.push_back(predict_best(run, source, static_cast<int>(count), machine, open));
  }
  if (json) return call.console.result(output.json());
  call.console.result(
      fmt::format("A prediction, not a measurement: {} ({} parameters, {}, sequences of {}) on {} "
                  "ranks, {} to a host.\n{}",
                  settings.model, with_commas(source.parameter_count()), name_of(settings.dtype),
                  seq_len, machine.is_gpu ? "GPU" : "CPU", machine.ranks_per_host, output.table()));
}

}  // namespace lockstep
