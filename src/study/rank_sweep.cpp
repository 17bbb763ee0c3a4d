#include "study/rank_sweep.hpp"

#include <algorithm>
#include <array>

#include "core/error.hpp"
#include "study/csv.hpp"

namespace lockstep {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RankSweepRow, mode, reduce, zero, ranks, global_batch, run,
                                   model, step_ms, tokens_per_s, peak_rss_bytes,
                                   state_bytes_per_rank, state_hash, oversubscribed, idle_ranks,
                                   error)

namespace {

constexpr std::array kColumns{"model",
                              "mode",
                              "reduce",
                              "zero",
                              "ranks",
                              "global_batch",
                              "step_ms",
                              "tokens_per_s",
                              "efficiency",
                              "peak_rss_bytes",
                              "state_bytes_per_rank",
                              "state_hash",
                              "oversubscribed",
                              "idle_ranks",
                              "run",
                              "error"};

/// A failed row has none of these.
constexpr std::array kFigures{"step_ms", "tokens_per_s", "peak_rss_bytes", "state_bytes_per_rank"};
constexpr std::array kCounts{
    "zero", "ranks", "global_batch", "peak_rss_bytes", "state_bytes_per_rank", "idle_ranks"};

Json fields_of(const RankSweep& sweep, const RankSweepRow& row) {
  Json fields = row;
  const std::optional<double> efficiency = sweep.efficiency_of(row);
  fields["efficiency"] = efficiency ? Json(*efficiency) : Json();
  for (const char* figure : kFigures) {
    if (!row.error.empty()) fields[figure] = nullptr;
  }
  return fields;
}

}  // namespace

void RankSweepRow::take_figures(const RunLog& log) {
  model = log.summary.at("settings").at("model");
  step_ms = log.steady_median(&RunLog::Step::step_ms);
  tokens_per_s = log.steady_median(&RunLog::Step::tokens_per_s);
  peak_rss_bytes = log.summary.at("peak_rss_bytes");
  state_bytes_per_rank = log.summary.at("state_bytes_per_rank");
  state_hash = log.summary.at("state_hash");
  oversubscribed = log.summary.at("oversubscribed");
  idle_ranks = std::max<Index>(
      0, ranks - ceil_div(global_batch, log.summary.at("settings").at("micro_batch")));
}

std::string RankSweepRow::caveat() const {
  if (oversubscribed) return "oversubscribed: no measure of speed";
  return idle_ranks > 0 ? fmt::format("{} rank(s) had no micro-batch", idle_ranks) : "";
}

std::string RankSweepRow::series() const {
  return fmt::format("{}, {}, ZeRO-{}", mode, reduce, zero);
}

RankSweep RankSweep::read(const std::filesystem::path& file) {
  Json json = read_json_object(file, {.bytes = 64 << 20, .values = 1 << 22});
  try {
    for (Json& row : json.at("rows")) {
      for (const char* figure : kFigures) {
        if (row.at(figure).is_null()) row[figure] = 0;
      }
      for (const char* count : kCounts) count_in(row, count, file.string());
    }
    RankSweep sweep{json.at("rows")};
    for (const RankSweepRow& row : sweep.rows)
      require(row.ranks > 0, "{} has a row with no ranks", file.string());
    return sweep;
  } catch (const Json::exception& error) {
    reject("{} was not written by lockstep scale: {}", file.string(), error.what());
  }
}

std::optional<double> RankSweep::efficiency_of(const RankSweepRow& row) const {
  if (!row.measures_speed()) return std::nullopt;
  const RankSweepRow* base = &row;
  for (const RankSweepRow& other : rows) {
    if (other.measures_speed() && other.series() == row.series() && other.ranks < base->ranks)
      base = &other;
  }
  return row.tokens_per_s / static_cast<double>(row.ranks) /
         (base->tokens_per_s / static_cast<double>(base->ranks));
}

std::string RankSweep::json() const {
  Json all = Json::array();
  for (const RankSweepRow& row : rows) all.push_back(fields_of(*this, row));
  return to_text(Json{{"rows", all}}, 2);
}

std::string RankSweep::csv() const {
  std::vector<Json> all;
  all.reserve(rows.size());
  for (const RankSweepRow& row : rows) all.push_back(fields_of(*this, row));
  return csv_of({kColumns.begin(), kColumns.end()}, all);
}

}  // namespace lockstep
