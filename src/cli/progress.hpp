#pragma once

#include "cli/console.hpp"
#include "core/stopwatch.hpp"
#include "train/trainer.hpp"

namespace lockstep {

/// A bar on a terminal, and plain lines in a log. Skips, spikes and validations get a line in both.
class Progress {
 public:
  /// Without a `period` in steps, a log gets a line every few seconds.
  Progress(const Console& console, Range steps, std::optional<Index> period)
      : console_(console), done_before_(steps.begin), steps_(steps.end), period_(period) {}
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  void show(const StepRecord& record);
  void show(Index step, const Validation& validation) const;

 private:
  std::string figures(const StepRecord& record) const;

  const Console& console_;
  Index done_before_;
  Index steps_;
  std::optional<Index> period_;
  Stopwatch clock_;
  double shown_at_ = 0;
  bool has_met_empty_step_ = false;
  /// Sums over recent steps, in which older ones fade.
  double recent_tokens_ = 0;
  double recent_seconds_ = 0;
};

/// "1:05" or "2:03:05"
std::string format_duration(double seconds);

}  // namespace lockstep
