#include "core/phase_clock.hpp"

#include <exception>
#include <numeric>

namespace lockstep {
namespace {

/// For destructors. A stream that has failed says so again at its next use.
template <class Mark>
void try_to(const Mark& mark) noexcept {
  try {
    mark();
  } catch (const std::exception&) {
    return;
  }
}

}  // namespace

double PhaseSeconds::total() const { return std::accumulate(by_work.begin(), by_work.end(), 0.0); }

PhaseClock::Running::Running(PhaseClock& clock) : clock_(clock) {
  clock.ended_ = 0;
  clock.begin_lap(Work::other);
  clock.device_.set_clock(&clock);
}

PhaseClock::Running::~Running() {
  clock_.device_.set_clock(nullptr);
  try_to([&] { clock_.end_lap(); });
}

void PhaseClock::begin_lap(Work work) {
  if (ended_ == laps_.size()) laps_.push_back({work, device_.create_timer()});
  laps_[ended_].work = work;
  laps_[ended_].timer->start(stream_);
}

void PhaseClock::end_lap() {
  laps_.at(ended_).timer->stop(stream_);
  ++ended_;
}

Work PhaseClock::switch_to(Work work) {
  const Work before = laps_.at(ended_).work;
  if (work == before) return before;
  end_lap();
  begin_lap(work);
  return before;
}

PhaseSeconds PhaseClock::read() const {
  PhaseSeconds seconds;
  if (ended_ > 0) laps_[ended_ - 1].timer->await();
  for (std::size_t lap = 0; lap < ended_; ++lap)
    seconds[laps_[lap].work] += laps_[lap].timer->seconds();
  return seconds;
}

Phase::Phase(Device& device, Work work) : device_(device) {
  if (device.clock() != nullptr) outer_ = device.clock()->switch_to(work);
  device.begin_range(kWorkNames[static_cast<int>(work)]);
}

Phase::~Phase() {
  device_.end_range();
  if (device_.clock() != nullptr) try_to([&] { device_.clock()->switch_to(outer_); });
}

}  // namespace lockstep
