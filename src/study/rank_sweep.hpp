#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "study/run_log.hpp"

namespace lockstep {

inline constexpr const char* kScaleFile = "scale.json";

/// One run of a scaling sweep.
struct RankSweepRow {
  std::string mode;
  std::string reduce;
  Index zero = 1;
  Index ranks = 1;
  Index global_batch = 0;
  /// Its folder, within the sweep's.
  std::string run{};

  std::string model{};
  double step_ms = 0;
  double tokens_per_s = 0;
  Index peak_rss_bytes = 0;
  Index state_bytes_per_rank = 0;
  std::string state_hash{};
  /// It had more ranks than GPUs, or more threads than cores, and so is no measure of speed.
  bool oversubscribed = false;
  /// How many had no micro-batch.
  Index idle_ranks = 0;
  /// Why it failed, or nothing.
  std::string error{};

  void take_figures(const RunLog& log);
  bool measures_speed() const { return error.empty() && !oversubscribed && tokens_per_s > 0; }
  /// What to know of its figures, if anything.
  std::string caveat() const;
  /// Rows with the same differ only in their ranks.
  std::string series() const;
};

struct RankSweep {
  /// Throws InputError.
  static RankSweep read(const std::filesystem::path& file);

  /// Tokens per second and rank, against the row of its series with the fewest ranks.
  std::optional<double> efficiency_of(const RankSweepRow& row) const;
  std::string json() const;
  std::string csv() const;

  std::vector<RankSweepRow> rows;
};

}  // namespace lockstep
