#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "core/device.hpp"

namespace lockstep {

/// What the compute stream spends a step on. `communication` and `gather` are its waits for them.
enum class Work : std::uint8_t {
  data,
  forward,
  backward,
  communication,
  norm,
  update,
  gather,
  check,
  other
};

inline constexpr std::array kWorkNames{"data",   "forward", "backward", "communication", "norm",
                                       "update", "gather",  "check",    "other"};

struct PhaseSeconds {
  double& operator[](Work work) { return by_work[static_cast<int>(work)]; }
  double operator[](Work work) const { return by_work[static_cast<int>(work)]; }
  double total() const;
  /// What a rank does by itself, and the others may have to wait for.
  double busy() const {
    return (*this)[Work::data] + (*this)[Work::forward] + (*this)[Work::backward];
  }

  std::array<double, kWorkNames.size()> by_work{};
};

/// Shares a stretch of a stream's time out among the kinds of work, by marks in the stream.
class PhaseClock {
 public:
  /// During its life, the device's phases go on this clock, which starts anew.
  class Running {
   public:
    explicit Running(PhaseClock& clock);
    Running(const Running&) = delete;
    Running& operator=(const Running&) = delete;
    ~Running();

   private:
    PhaseClock& clock_;
  };

  PhaseClock(Device& device, Stream& stream) : device_(device), stream_(stream) {}

  /// Returns the work that it ends.
  Work switch_to(Work work);
  /// Of the laps that have been ended. Blocks the host until the stream has passed them.
  PhaseSeconds read() const;

 private:
  struct Lap {
    Work work;
    std::unique_ptr<Timer> timer;
  };

  void begin_lap(Work work);
  void end_lap();

  Device& device_;
  Stream& stream_;
  /// Kept from one run to the next, so that a steady step makes no new timer.
  std::vector<Lap> laps_;
  std::size_t ended_ = 0;
};

/// Names the work that is queued during its life, for the device's profiler and its running clock.
/// Time goes to the innermost.
class Phase {
 public:
  Phase(Device& device, Work work);
  Phase(const Phase&) = delete;
  Phase& operator=(const Phase&) = delete;
  ~Phase();

 private:
  Device& device_;
  Work outer_ = Work::other;
};

}  // namespace lockstep
