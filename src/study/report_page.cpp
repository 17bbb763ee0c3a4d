#include "study/report_page.hpp"

#include <fmt/format.h>

#include <cmath>
#include <map>

#include "study/html.hpp"

namespace lockstep {
namespace {

using Style = Chart::Series::Style;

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

std::string sweep_section(const NamedSweep& named) {
  const RankSweep& sweep = named.sweep;
  std::vector<std::vector<std::string>> rows{{"Series", "Ranks", "Batch", "Step, ms", "Tokens/s",
                                              "Efficiency", "Host memory", "State hash"}};
  Chart speed{"ranks", Chart::Scale::log2, Chart::Scale::log2};
  Chart efficiency{.x_label = "ranks", .x_scale = Chart::Scale::log2};
  std::map<std::string, Index> numbers;
  for (const RankSweepRow& row : sweep.rows) {
    const auto [entry, is_new] = numbers.try_emplace(row.series(), std::ssize(numbers));
    const Index number = entry->second;
    if (is_new) {
      for (const Style style : {Style::line, Style::dots, Style::dashes}) {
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
  return fmt::format(R"(<h2>Sweep {}</h2>{}<div class="charts">{}{}</div>)", escaped(named.name),
                     table_of(rows),
                     figure("Tokens per second", "Dashes are ideal scaling.", speed),
                     figure("Efficiency", "Against the fewest ranks of each series.", efficiency));
}

}  // namespace

std::string report_page(const Study& study, Abscissa x) {
  std::string page = fmt::format("{}{}{}{}", kReportOpening, kHead, run_section(study, x),
                                 final_loss_section(study));
  for (const NamedSweep& sweep : study.rank_sweeps) page += sweep_section(sweep);
  return page + "\n";
}

}  // namespace lockstep
