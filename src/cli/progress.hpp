#pragma once

#include "cli/console.hpp"
#include "core/stopwatch.hpp"
#include "train/trainer.hpp"

namespace lockstep {

/// A bar on a terminal, and plain lines in a log. Skips, spikes and validations get a line in both.
class Progress {
 public:
  Progress(const Console& console, Range steps)
      : console_(console), done_before_(steps.begin), steps_(steps.end) {}
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  void show(const StepRecord& record);

 private:
  std::string figures(const StepRecord& record) const;

  const Console& console_;
  Index done_before_;
  Index steps_;
  Stopwatch clock_;
  double shown_at_ = 0;
  /// Sums over recent steps, in which older ones fade.
  bool has_met_empty_step_ = false;
  double recent_tokens_ = 0;
  double recent_seconds_ = 0;
};

/// "1:05" or "2:03:05"
std::string format_duration(double seconds);

}  // namespace lockstep
