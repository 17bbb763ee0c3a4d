#include "study/report_page.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "core/host.hpp"
#include "study/chart.hpp"

namespace lockstep {
namespace {

using Step = RunLog::Step;
using Line = Chart::Series;

constexpr std::string_view kHead = R"(
<meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Lockstep report</title>
<style>
body { font: 15px/1.4 system-ui, sans-serif; color: #222; background: #fff; max-width: 1180px; margin: 2em auto; padding: 0 1em }
h3, p { margin: 0; overflow-wrap: anywhere } h2 { overflow-wrap: anywhere } p { color: #666; font-size: 13px }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(480px, 100%), 1fr)); gap: 1.5em; margin: 1.5em 0 }
.scrolls { overflow-x: auto } label { white-space: nowrap }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .25em .6em; border-bottom: 1px solid #ddd; text-align: right }
th:first-child, td:first-child { text-align: left; overflow-wrap: anywhere; min-width: 12em }
i { display: inline-block; width: .8em; height: .8em; margin: 0 .35em 0 .6em } td i { margin-left: 0 }
.bar { display: flex; height: 1.5em; margin: .1em 0 .6em }
svg text { font-size: 12px; fill: #555 } .grid { stroke: #e6e6e6 } .series { stroke-width: 1.5; stroke-linejoin: round }
</style>
<h1>Lockstep report</h1>
)";

std::string swatch(Index number) {
  return fmt::format(R"(<i style="background:{}"></i>)", colour_number(number));
}

std::string shown(double value, int decimals, std::string_view unit = "") {
  return std::isfinite(value) ? fmt::format("{:.{}f}{}", value, decimals, unit) : "";
}

std::string shown_bytes(double bytes) { return bytes > 0 ? format_bytes(bytes) : ""; }

/// The cells are HTML, and the first row is the heading.
std::string table_of(const std::vector<std::vector<std::string>>& rows) {
  std::string text = R"(<div class="scrolls"><table>)";
  for (const auto& row : rows) {
    text += "<tr>";
    for (const std::string& cell : row)
      text += fmt::format("<{0}>{1}</{0}>", &row == rows.data() ? "th" : "td", cell);
    text += "</tr>\n";
  }
  return text + "</table></div>\n";
}

/// The note is HTML.
std::string figure(std::string_view title, std::string_view note, const std::string& body) {
  return fmt::format("<section><h3>{}</h3><p>{}</p>{}</section>\n", title, note, body);
}

std::string run_table(const std::vector<RunLog>& runs) {
  std::vector<std::vector<std::string>> rows{{"Run", "Ranks", "Steps", "Skipped", "Last loss",
                                              "Validation", "Tokens/s", "MFU", "Host memory"}};
  for (Index number = 0; const RunLog& run : runs) {
    rows.push_back({swatch(number++) + escaped(run.name), shown(number_in(run.summary, "ranks"), 0),
                    shown(run.steps.back().step, 0),
                    std::to_string(std::ranges::count(run.steps, true, &Step::skipped)),
                    shown(run.steps.back().loss, 4), shown(number_in(run.summary, "val_loss"), 4),
                    shown(run.steady_median(&Step::tokens_per_s), 0),
                    shown(100 * run.steady_median(&Step::mfu), 0, "%"),
                    shown_bytes(number_in(run.summary, "peak_rss_bytes"))});
  }
  return table_of(rows);
}

/// Crosses are for the skipped steps alone.
void add_lines(Chart& chart, const std::vector<RunLog>& runs, double Step::* field,
               Line::Style style = Line::Style::line) {
  for (Index number = 0; const RunLog& run : runs) {
    Line& line = chart.series.emplace_back(Line{run.name, colour_number(number++), style, {}});
    for (const Step& step : run.steps) {
      if (style != Line::Style::crosses || step.skipped)
        line.points.push_back({step.step, step.*field});
    }
  }
}

Chart chart_of(const std::vector<RunLog>& runs, double Step::* field,
               Chart::Scale scale = Chart::Scale::linear) {
  Chart chart{.x_label = "step", .y_scale = scale};
  add_lines(chart, runs, field);
  return chart;
}

std::string phase_figure(const std::vector<RunLog>& runs) {
  double longest = 1e-9;
  for (const RunLog& run : runs) longest = std::max(longest, run.steady_mean_phases().total());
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

std::string run_section(const std::vector<RunLog>& runs) {
  Chart loss = chart_of(runs, &Step::loss);
  add_lines(loss, runs, &Step::val_loss, Line::Style::rings);
  Chart norm = chart_of(runs, &Step::grad_norm, Chart::Scale::log10);
  for (Index number = 0; const RunLog& run : runs) {
    const double limit = number_in(run.summary.value("settings", Json()), "clip");
    norm.series.push_back({"--clip of " + run.name,
                           colour_number(number++),
                           Line::Style::dashes,
                           {{run.steps.front().step, limit}, {run.steps.back().step, limit}}});
  }
  Chart scale = chart_of(runs, &Step::loss_scale, Chart::Scale::log2);
  add_lines(scale, runs, &Step::loss_scale, Line::Style::crosses);
  return fmt::format(
      R"(<h2>Runs</h2>{}<div class="charts">{}{}{}{}{}{}</div>)", run_table(runs),
      figure("Loss", "Rings are validation losses.", loss.svg()),
      figure("Gradient norm", "Before clipping. Dashes are the limit.", norm.svg()),
      figure("Clip factor", "What the gradient was multiplied by.",
             chart_of(runs, &Step::clip_factor).svg()),
      figure("Loss scale", "Crosses are skipped steps.", scale.svg()),
      figure("Tokens per second", "Over all ranks.", chart_of(runs, &Step::tokens_per_s).svg()),
      phase_figure(runs));
}

std::string sweep_section(const NamedSweep& named) {
  const Sweep& sweep = named.sweep;
  std::vector<std::vector<std::string>> rows{{"Series", "Ranks", "Batch", "Step, ms", "Tokens/s",
                                              "Efficiency", "Host memory", "State hash"}};
  Chart speed{"ranks", Chart::Scale::log2, Chart::Scale::log2};
  Chart efficiency{.x_label = "ranks", .x_scale = Chart::Scale::log2};
  std::map<std::string, Index> numbers;
  for (const SweepRow& row : sweep.rows) {
    const auto [entry, is_new] = numbers.try_emplace(row.series(), std::ssize(numbers));
    const Index number = entry->second;
    if (is_new) {
      for (const Line::Style style : {Line::Style::line, Line::Style::dots, Line::Style::dashes}) {
        speed.series.push_back({row.series(), colour_number(number), style, {}});
        efficiency.series.push_back(speed.series.back());
      }
    }
    std::string verdict = row.error.empty() ? row.caveat() : escaped(row.error);
    if (const std::optional<double> share = sweep.efficiency_of(row)) {
      verdict = shown(100 * *share, 0, "%") + (row.caveat().empty() ? "" : "; " + row.caveat());
      for (Index part = 0; part < 3; ++part) {
        const auto ranks = static_cast<double>(row.ranks);
        const double of_measured = part == 2 ? 1 / *share : 1;
        speed.series[3 * number + part].points.push_back({ranks, row.tokens_per_s * of_measured});
        efficiency.series[3 * number + part].points.push_back({ranks, *share * of_measured});
      }
    }
    const double ran = row.error.empty() ? 1 : std::nan("");
    rows.push_back({swatch(number) + escaped(row.series()), std::to_string(row.ranks),
                    std::to_string(row.global_batch), shown(ran * row.step_ms, 1),
                    shown(ran * row.tokens_per_s, 0), verdict,
                    shown_bytes(static_cast<double>(row.peak_rss_bytes)),
                    escaped(row.state_hash.substr(0, 8))});
  }
  return fmt::format(
      R"(<h2>Sweep {}</h2>{}<div class="charts">{}{}</div>)", escaped(named.name), table_of(rows),
      figure("Tokens per second", "Dashes are ideal scaling.", speed.svg()),
      figure("Efficiency", "Against the fewest ranks of each series.", efficiency.svg()));
}

}  // namespace

std::string report_page(const std::vector<RunLog>& runs, const std::vector<NamedSweep>& sweeps) {
  std::string page =
      fmt::format("{}{}{}", kReportOpening, kHead, runs.empty() ? "" : run_section(runs));
  for (const NamedSweep& sweep : sweeps) page += sweep_section(sweep);
  return page + "\n";
}

}  // namespace lockstep
