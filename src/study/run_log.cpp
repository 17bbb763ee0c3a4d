#include "study/run_log.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>

#include "core/error.hpp"
#include "io/input_file.hpp"
#include "io/mapped_file.hpp"
#include "train/run_folder.hpp"

namespace lockstep {
namespace {

constexpr double kAbsent = std::numeric_limits<double>::quiet_NaN();

/// Older logs lack the totals, which then follow from the step `before`.
RunLog::Step step_in(const Json& line, const RunLog::Step& before) {
  const auto number = [&](const char* name) { return number_in(line, name); };
  RunLog::Step step{number("step"),
                    number("loss"),
                    number("val_loss"),
                    number("grad_norm"),
                    number("clip_factor"),
                    number("loss_scale"),
                    number("step_ms"),
                    number("tokens_per_s"),
                    number("mfu"),
                    line.value("skipped", Json()) == true,
                    {},
                    number("lr"),
                    number("noise_scale"),
                    number("tokens"),
                    number("flops"),
                    before.seconds + std::fmax(number("step_ms"), 0) / 1e3};
  if (std::isnan(step.tokens))
    step.tokens = before.tokens + std::round(step.tokens_per_s * step.step_ms / 1e3);
  if (step.skipped) step.clip_factor = kAbsent;
  const Json phases = line.value("phase_ms", Json());
  for (std::size_t work = 0; work < kWorkNames.size(); ++work)
    step.phases.by_work[work] = std::fmax(number_in(phases, kWorkNames[work]), 0) / 1e3;
  return step;
}

std::span<const RunLog::Step> steady(std::span<const RunLog::Step> steps) {
  if (steps.size() > 1 && steps.front().step == 0) steps = steps.subspan(1);
  return steps.size() > 2 ? steps.subspan(2) : steps;
}

}  // namespace

double number_in(const Json& object, const char* name) {
  return object.contains(name) && object[name].is_number() ? object[name].get<double>() : kAbsent;
}

RunLog::RunLog(const std::filesystem::path& folder) : name(folder.string()) {
  constexpr JsonLimits kLimits{.bytes = 64 << 20, .values = 1 << 22};
  const MappedFile file(folder / "metrics.jsonl");
  std::string_view text = file.bytes();
  for (Index number = 1; !text.empty(); ++number) {
    const std::size_t end = text.find('\n');
    const std::string_view line = text.substr(0, end);
    text.remove_prefix(end == std::string_view::npos ? text.size() : end + 1);
    // A run that goes on, or was killed, may have written half of its last line.
    const bool is_torn = end == std::string_view::npos && !Json::accept(line);
    if (is_torn || line.find_first_not_of(" \t\r") == std::string_view::npos) continue;
    const std::string place = fmt::format("{}, line {},", file.path().string(), number);
    steps.push_back(
        step_in(parse_json_object(line, place, kLimits), steps.empty() ? Step{} : steps.back()));
    require(!std::isnan(steps.back().step), "{} has no step", place);
  }
  require(!steps.empty(), "{} has no step yet", file.path().string());
  if (is_there(folder / kSummaryFile)) summary = read_json_object(folder / kSummaryFile, kLimits);
  if (summary.value("settings", Json()).is_object()) {
    settings = summary["settings"];
  } else if (is_there(folder / kSettingsFile)) {
    settings = read_json_object(folder / kSettingsFile, kLimits);
  }
}

bool RunLog::has_diverged() const {
  const auto first =
      std::ranges::find_if(steps, [](const Step& step) { return std::isfinite(step.loss); });
  const Step& last = steps.back();
  // A step may be skipped for other reasons, and then has a norm of 0.
  const bool has_overflowed = std::isnan(last.loss) && std::isnan(last.grad_norm) && last.skipped;
  // A trained model's low loss can double from one batch to the next.
  const double guessing_bytes = std::log(256);
  return has_overflowed || (first != steps.end() && std::fmax(last.loss, final_loss()) >
                                                        std::max(2 * first->loss, guessing_bytes));
}

double RunLog::steady_median(double Step::* field) const {
  std::vector<double> values;
  for (const Step& step : steady(steps)) {
    if (!std::isnan(step.*field)) values.push_back(step.*field);
  }
  if (values.empty()) return kAbsent;
  std::ranges::sort(values);
  return (values[values.size() / 2] + values[(values.size() - 1) / 2]) / 2;
}

PhaseSeconds RunLog::steady_mean_phases() const {
  PhaseSeconds mean;
  for (const Step& step : steady(steps)) {
    for (std::size_t work = 0; work < kWorkNames.size(); ++work)
      mean.by_work[work] += step.phases.by_work[work] / static_cast<double>(steady(steps).size());
  }
  return mean;
}

}  // namespace lockstep
