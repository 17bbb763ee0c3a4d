// A report's table of runs, and their curves.

#include <algorithm>
#include <array>
#include <cmath>
#include <tuple>

#include "core/error.hpp"
#include "study/html.hpp"
#include "study/report_page.hpp"

namespace lockstep {
namespace {

using Step = RunLog::Step;
using Line = Chart::Series;

std::string run_table(const Study& study) {
  const std::vector<std::string> settings = study.differing_settings();
  std::vector<std::vector<std::string>> rows{{"Run"}};
  for (const std::string& name : settings) rows.back().push_back(escaped(name));
  rows.back().insert(rows.back().end(), {"Ranks", "Steps", "Skipped", "Last loss", "Validation",
                                         "Tokens/s", "MFU", "Host memory"});
  for (Index number = 0; const RunLog& run : study.runs) {
    std::vector<std::string>& row = rows.emplace_back(1, swatch(number++) + escaped(run.name));
    for (const std::string& name : settings)
      row.push_back(escaped(as_text(run.settings.value(name, Json()))));
    row.insert(row.end(),
               {shown(number_in(run.summary, "ranks"), 0), shown(run.steps.back().step, 0),
                std::to_string(std::ranges::count(run.steps, true, &Step::skipped)),
                run.has_diverged() ? "diverged" : shown(run.steps.back().loss, 4),
                run.has_diverged() ? "" : shown(run.final_loss(), 4),
                shown(run.steady_median(&Step::tokens_per_s), 0),
                shown(100 * run.steady_median(&Step::mfu), 0, "%"),
                shown_bytes(number_in(run.summary, "peak_rss_bytes"))});
  }
  return table_of(rows);
}

/// Charts of all runs over one abscissa.
class Curves {
 public:
  Curves(const std::vector<RunLog>& runs, Abscissa x) : runs_(runs), x_(x) {
    constexpr std::array kAxes{std::pair("step", &Step::step), std::pair("tokens", &Step::tokens),
                               std::pair("FLOPs", &Step::flops),
                               std::pair("seconds", &Step::seconds)};
    std::tie(label_, along_) = kAxes.at(static_cast<std::size_t>(x));
    for (const RunLog& run : runs)
      require(!std::isnan(run.steps.back().*along_), "--x: {} has not logged its {}", run.name,
              label_);
  }

  Chart of(double Step::* field, Chart::Scale scale = Chart::Scale::linear) const {
    Chart chart{.x_label = label_,
                .x_scale = x_ == Abscissa::flops ? Chart::Scale::log10 : Chart::Scale::linear,
                .y_scale = scale,
                .least_x_step = x_ == Abscissa::seconds ? 0.0 : 1.0};
    add(chart, field, Line::Style::line);
    return chart;
  }

  /// Crosses are for the skipped steps alone.
  void add(Chart& chart, double Step::* field, Line::Style style) const {
    for (Index number = 0; const RunLog& run : runs_) {
      Line& line = chart.series.emplace_back(
          Line{run.name, colour_number(number++), style, {}, run.has_diverged()});
      for (const Step& step : run.steps) {
        if (style != Line::Style::crosses || step.skipped)
          line.points.push_back({step.*along_, step.*field});
      }
    }
  }

  Chart loss() const {
    Chart chart = of(&Step::loss);
    add(chart, &Step::val_loss, Line::Style::rings);
    // So that a spike, however high, leaves the rest to be seen.
    double highest_start = 0;
    for (const RunLog& run : runs_)
      highest_start =
          std::fmax(highest_start, std::fmax(run.steps.front().loss, run.steps.front().val_loss));
    if (highest_start > 0) chart.y_limit = 2 * highest_start;
    return chart;
  }

  Chart gradient_norm() const {
    Chart chart = of(&Step::grad_norm, Chart::Scale::log10);
    if (!chart.has_points()) return chart;
    for (Index number = 0; const RunLog& run : runs_) {
      const double limit = number_in(run.settings, "clip");
      chart.series.push_back(
          {"--clip of " + run.name,
           colour_number(number++),
           Line::Style::dashes,
           {{run.steps.front().*along_, limit}, {run.steps.back().*along_, limit}}});
    }
    return chart;
  }

 private:
  const std::vector<RunLog>& runs_;
  Abscissa x_;
  const char* label_ = nullptr;
  double Step::* along_ = nullptr;
};

std::string phase_figure(const std::vector<RunLog>& runs) {
  double longest = 0;
  for (const RunLog& run : runs) longest = std::max(longest, run.steady_mean_phases().total());
  if (longest == 0) return {};
  std::string legend;
  for (Index work = 0; work < std::ssize(kWorkNames); ++work)
    legend += fmt::format("<label>{}{}</label> ", swatch(work), kWorkNames[work]);
  std::string bars = fmt::format("<p>{}</p><br>", legend);
  for (const RunLog& run : runs) {
    const PhaseSeconds phases = run.steady_mean_phases();
    bars += fmt::format(R"(<p>{}: {:.1f} ms</p><div class="bar">)", escaped(run.name),
                        1e3 * phases.total());
    for (Index work = 0; work < std::ssize(kWorkNames); ++work) {
      bars +=
          fmt::format(R"(<span style="width:{:.2f}%;background:{}" title="{}: {:.2f} ms"></span>)",
                      100 * phases.by_work[work] / longest, colour_number(work), kWorkNames[work],
                      1e3 * phases.by_work[work]);
    }
    bars += "</div>";
  }
  return figure("Time per step", "The mean on rank 0, after the first two steps.", bars);
}

}  // namespace

std::string run_section(const Study& study, Abscissa x) {
  if (study.runs.empty()) return {};
  const Curves curves(study.runs, x);
  const Chart clip = curves.of(&Step::clip_factor);
  Chart scale = curves.of(&Step::loss_scale, Chart::Scale::log2);
  curves.add(scale, &Step::loss_scale, Line::Style::crosses);
  const bool has_skips = std::ranges::any_of(
      study.runs, [](const RunLog& run) { return std::ranges::any_of(run.steps, &Step::skipped); });
  const std::string figures =
      figure("Loss",
             "Rings are validation losses. A line that leaves the frame runs along its edge.",
             curves.loss()) +
      figure("Gradient norm", "Before clipping. Dashes are the limit.", curves.gradient_norm()) +
      figure("Learning rate", "As each step used it.", curves.of(&Step::lr)) +
      figure("Gradient noise scale", "In tokens. A batch much larger than this is wasted.",
             curves.of(&Step::noise_scale, Chart::Scale::log10)) +
      (clip.departs_from(1) ? figure("Clip factor", "What the gradient was multiplied by.", clip)
                            : "") +
      (scale.departs_from(1) || has_skips
           ? figure("Loss scale", "Crosses are skipped steps.", scale)
           : "") +
      figure("Tokens per second", "Over all ranks.", curves.of(&Step::tokens_per_s)) +
      phase_figure(study.runs);
  return fmt::format(R"(<h2>Runs</h2>{}<div class="charts">{}</div>)", run_table(study), figures);
}

}  // namespace lockstep
