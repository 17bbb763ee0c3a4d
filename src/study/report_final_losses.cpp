// A report's final losses: against each swept option, and against compute.

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "study/html.hpp"
#include "study/report_page.hpp"

namespace lockstep {
namespace {

constexpr const char* kNeutral = "#999999";

bool has_final_loss(const RunLog& run) {
  return std::isfinite(run.final_loss()) && !run.has_diverged();
}

/// By size if they are numbers, and else in the order of the runs.
std::vector<Json> values_of(const Study& study, const std::string& setting) {
  std::vector<Json> values;
  for (const RunLog& run : study.runs) {
    const Json value = run.settings.value(setting, Json());
    if (std::ranges::count(values, value) == 0) values.push_back(value);
  }
  if (std::ranges::all_of(values, &Json::is_number)) std::ranges::sort(values, std::less<>());
  return values;
}

Chart chart_against(const Study& study, const std::string& setting,
                    const std::vector<std::string>& swept) {
  const std::vector<Json> values = values_of(study, setting);
  Chart chart{.x_label = setting};
  for (const Json& value : values)
    chart.categories.push_back(fmt::format("{:.20}", as_text(value)));
  std::map<std::string, std::vector<Chart::Point>> alike;
  for (Index number = 0; const RunLog& run : study.runs) {
    const std::string colour = colour_number(number++);
    if (!has_final_loss(run)) continue;
    const auto place =
        std::ranges::find(values, run.settings.value(setting, Json())) - values.begin();
    const Chart::Point point{static_cast<double>(place), run.final_loss()};
    chart.series.push_back({run.name, colour, Chart::Series::Style::dots, {point}});
    std::string others;
    for (const std::string& name : swept) {
      if (name != setting)
        others += fmt::format("{}={} ", name, as_text(run.settings.value(name, Json())));
    }
    alike[others].push_back(point);
  }
  for (auto& [others, points] : alike) {
    std::ranges::sort(points, {}, &Chart::Point::x);
    if (points.size() > 1)
      chart.series.insert(chart.series.begin(),
                          {others, kNeutral, Chart::Series::Style::line, points});
  }
  return chart;
}

std::string law_figures(const Study& study, const ScalingLaw& law) {
  constexpr int kPieces = 50;
  Chart chart{.x_label = "FLOPs", .x_scale = Chart::Scale::log10};
  Chart::Series& curve = chart.series.emplace_back(
      Chart::Series{"the fit", kNeutral, Chart::Series::Style::dashes, {}});
  const double least = law.frontier.front().flops;
  for (int i = 0; i <= kPieces; ++i) {
    const double flops = least * std::pow(law.frontier.back().flops / least, 1.0 * i / kPieces);
    curve.points.push_back({flops, law.at(flops)});
  }
  for (Index number = 0; const RunLog& run : study.runs) {
    const std::string colour = colour_number(number++);
    const bool is_fitted = std::ranges::count(law.frontier, run.name, &ScalingLaw::Point::run) > 0;
    if (has_final_loss(run))
      chart.series.push_back({run.name,
                              colour,
                              is_fitted ? Chart::Series::Style::dots : Chart::Series::Style::rings,
                              {{run.steps.back().flops, run.final_loss()}}});
  }
  std::vector<std::vector<std::string>> rows{{"Run", "FLOPs", "Loss", "Residual"}};
  for (const ScalingLaw::Point& point : law.frontier)
    rows.push_back({escaped(point.run), fmt::format("{:.3g}", point.flops), shown(point.loss, 4),
                    shown(law.residual_of(point), 4)});
  return figure("Against compute", law.describe() + ". Rings are off the frontier.", chart) +
         figure("Residuals", "The loss less the fit.", table_of(rows));
}

}  // namespace

std::string final_loss_section(const Study& study) {
  std::string figures = study.law ? law_figures(study, *study.law) : "";
  const std::vector<std::string> swept = study.swept_settings();
  for (const std::string& setting : swept) {
    if (std::ranges::count_if(study.runs, has_final_loss) < 2) break;
    figures += figure("Against " + setting, "Lines join runs that differ in this alone.",
                      chart_against(study, setting, swept));
  }
  return figures.empty()
             ? ""
             : fmt::format(R"(<h2>Final validation loss</h2><div class="charts">{}</div>)",
                           figures);
}

}  // namespace lockstep
