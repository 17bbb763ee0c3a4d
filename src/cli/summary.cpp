#include "cli/summary.hpp"

#include "comm/mpi/mpi.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "cli/run_record.hpp"
#include "core/host.hpp"
#include "io/json.hpp"
#include "lockstep/version.hpp"
#include "train/state_export.hpp"

namespace lockstep {
namespace {

using Object = nlohmann::ordered_json;

}  // namespace

Object versions() {
  return {{"lockstep", LOCKSTEP_VERSION_STRING}, {"compiler", __VERSION__}, {"mpi", mpi_library()}};
}

Object fast_paths_of(const Runtime& runtime, DType dtype) {
  Object states = Object::object();
  for (const auto& [name, state] : runtime.fast_paths(dtype)) states[name] = state;
  return states;
}

std::string describe_fast_paths(const Runtime& runtime, DType dtype) {
  std::vector<std::string> paths;
  for (const auto& [name, state] : runtime.fast_paths(dtype))
    paths.push_back(state == "on" ? name : fmt::format("{} ({})", name, state));
  return paths.empty() ? "none for this type" : fmt::format("{}", fmt::join(paths, ", "));
}

Object hardware_of(const Runtime& runtime) {
  Object ranks = Object::array();
  for (const RankInfo& rank : runtime.ranks()) {
    ranks.push_back({{"host", rank.host},
                     {"device", rank.device},
                     {"processor", rank.processor},
                     {"kernels", rank.kernels},
                     {"threads", rank.threads}});
  }
  return ranks;
}

std::string summarize(const Runtime& runtime, const TrainPlan& plan, const ShardedAdamW& optimizer,
                      const RunTotals& totals, const Ending& ending) {
  const std::string_view stopped_by = ending.stopped_by;
  const Object hash = ending.is_urgent ? Object() : Object(state_hash(optimizer, plan));
  const Diagnostics diagnostics = optimizer.diagnostics();
  const Index peak = std::ranges::max(runtime.world().all_gather(peak_resident_bytes()));
  Object summary = {{"ranks", runtime.world().size()},
                    {"steps", totals.steps},
                    {"tokens", totals.spent.tokens},
                    {"flops", totals.spent.flops},
                    {"stopped_by", stopped_by.empty() ? Object() : Object(stopped_by)},
                    {"exported", ending.is_exported},
                    {"skipped_steps", totals.skipped_steps},
                    {"val_loss", totals.validation ? Object(totals.validation->loss) : Object()},
                    {"reference_checks", totals.reference_checks},
                    {"parameters", plan.source.parameter_count()},
                    {"trained_parameters", plan.source.trained_parameter_count()},
                    {"state_bytes_per_rank", diagnostics.state_bytes},
                    {"staging_bytes_per_rank", diagnostics.staging_bytes},
                    {"peak_rss_bytes", peak},
                    {"state_hash", hash},
                    {"seconds", totals.seconds},
                    {"transport", diagnostics.transport},
                    {"oversubscribed", runtime.is_oversubscribed()},
                    {"tf32", runtime.uses_tf32()},
                    {"fast_paths", fast_paths_of(runtime, plan.settings.dtype)},
                    {"deterministic_attention", runtime.kernel_options().deterministic_attention},
                    {"settings", settings_of(plan)},
                    {"versions", versions()},
                    {"hardware", hardware_of(runtime)}};
  if (totals.validation && !totals.validation->by_source.empty())
    summary["val_losses"] = totals.validation->by_source;
  return to_text(summary, 2);
}

}  // namespace lockstep
