#include "cli/progress.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/host.hpp"

namespace lockstep {

Progress::~Progress() { console_.status(""); }  // So that an error starts on a clean line.

std::string Progress::figures(const StepRecord& record) const {
  const double left = clock_.seconds() / static_cast<double>(record.step - done_before_) *
                      static_cast<double>(steps_ - record.step);
  const bool has_loss = record.report.count() > 0;
  return fmt::format(
      "{}/{}  loss {}  norm {:.3g}  lr {:.2g}  {} tokens  {} tokens/s  {} left", record.step,
      steps_, has_loss ? fmt::format("{:.4f}", record.report.loss()) : "none",
      record.report.grad_norm(), record.report.lr(),
      abbreviated(static_cast<double>(record.spent.tokens)),
      with_commas(std::llround(recent_tokens_ / recent_seconds_)), format_duration(left));
}

void Progress::show(Index step, const Validation& validation) const {
  const std::string each =
      validation.by_source.empty()
          ? ""
          : fmt::format("; by source {:.4f}", fmt::join(validation.by_source, ", "));
  console_.line(fmt::format("step {}  validation loss {:.4f}{}", step, validation.loss, each));
}

void Progress::show(const StepRecord& record) {
  constexpr double kBarPeriod = 0.1;
  constexpr double kLogPeriod = 5;
  constexpr double kFade = 0.9;
  recent_tokens_ = kFade * recent_tokens_ + static_cast<double>(record.tokens);
  recent_seconds_ = kFade * recent_seconds_ + record.seconds;

  const bool on_terminal = console_.columns() > 0;
  const bool last = record.step == steps_;
  const bool due = clock_.seconds() - shown_at_ >= (on_terminal ? kBarPeriod : kLogPeriod);
  const bool is_logged = period_ ? record.step % *period_ == 0
                                 : !on_terminal && (due || record.step == done_before_ + 1);
  if (last || is_logged) console_.line("step " + figures(record));
  if (const std::optional<Spike> spike = record.report.spike()) {
    std::string rises;
    for (const auto& [tensor, factor] : spike->rises)
      rises += fmt::format("{} {} {:.3g}x", rises.empty() ? "; risen most:" : ",", tensor, factor);
    console_.line(
        fmt::format("step {} {}: a spike in the gradient norm, to {:.3g}, which is {:.1f} standard "
                    "deviations high{}",
                    record.step, record.report.skipped() ? "skipped" : "applied",
                    record.report.grad_norm(), spike->deviations, rises));
  } else if (record.report.skip_reason() == SkipReason::no_examples) {
    if (!std::exchange(has_met_empty_step_, true)) {
      console_.notice(fmt::format(
          "step {} has no target, since the loss mask drops all of its tokens. Such steps are "
          "skipped, and "
          "do not advance the schedule. Shards made again with lockstep-tokenize would have none",
          record.step));
    }
  } else if (record.report.skipped()) {
    console_.line(fmt::format("step {} skipped: {}, at loss scale {:g}", record.step,
                              record.skip_cause, record.report.loss_scale()));
  }
  if (record.validation) show(record.step, *record.validation);
  if (!due) return;

  shown_at_ = clock_.seconds();
  if (on_terminal && !last) {
    constexpr Index kRoomForFigures = 92;
    const Index width = std::clamp<Index>(console_.columns() - kRoomForFigures, 5, 40);
    const std::string done(width * record.step / steps_, '#');
    console_.status(fmt::format("[{:.<{}}] {}", done, width, figures(record)));
  }
}

std::string format_duration(double seconds) {
  const Index whole = std::llround(seconds);
  if (whole < 3600) return fmt::format("{}:{:02}", whole / 60, whole % 60);
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

}  // namespace lockstep
