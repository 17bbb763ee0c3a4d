#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/adamw.hpp"
#include "lockstep/detail.hpp"

namespace lockstep {

/// A gradient norm far above the recent ones.
struct Spike {
  /// Standard deviations above their mean.
  double deviations = 0;
  /// Up to three parameters whose norms rose most, each with the factor over its running mean.
  std::vector<std::pair<std::string, double>> rises{};
};

/// What a step found, which is the same on all ranks. The first read waits for the step's decision,
/// and must come within 16 steps; a report that nobody reads costs no wait.
class StepReport {
 public:
  /// The global L2 norm of the averaged gradient: unscaled, and before clipping. It is 0 if the
  /// step was skipped for another reason than its gradient.
  double grad_norm() const;
  double clip_factor() const;
  /// What this step's gradients carried: the loss scale, or the caller's gradient scale.
  double loss_scale() const;
  /// The scheduled rate of the parameters in no group.
  double lr() const;
  /// The sum of all ranks' counts, and the tallied loss divided by it.
  double count() const;
  double loss() const;

  bool skipped() const { return skip_reason() != SkipReason::none; }
  SkipReason skip_reason() const;
  /// The name of the first parameter whose gradient is to blame, or empty.
  std::string bad_tensor() const;
  /// That of the last, which is where backward first met a value that is not finite.
  std::string last_bad_tensor() const;
  /// With this step.
  std::uint64_t skips_in_a_row() const;
  /// Beyond Options::skip_spikes; or, if no spike is skipped, beyond six standard deviations.
  std::optional<Spike> spike() const;

  /// With Options::noise_scale, the batch size beyond which a larger batch stops paying, smoothed
  /// over about 100 steps. It is in the units of the count, or without one in small batches. A
  /// small batch is a rank's gradient, or a micro-batch where each is reduced alone. Empty until a
  /// step has had two.
  std::optional<double> noise_scale() const;
  /// As grad_norm(), for each parameter. Their last bits may depend on the number of ranks. Every
  /// call must come within 16 steps.
  std::vector<double> grad_norms() const;

  /// Whether any rank set StepOptions::stop.
  bool stop_requested() const;
  /// Which gave the largest StepOptions::busy_seconds, and what that was.
  int slowest_rank() const;
  double slowest_seconds() const;

 private:
  friend struct detail::Access;
  StepReport(std::shared_ptr<const detail::ReportSource> source, Index ticket)
      : source_(std::move(source)), ticket_(ticket) {}

  const detail::StepResult& result() const;

  std::shared_ptr<const detail::ReportSource> source_;
  Index ticket_;
  mutable std::shared_ptr<const detail::StepResult> result_;
};

}  // namespace lockstep
