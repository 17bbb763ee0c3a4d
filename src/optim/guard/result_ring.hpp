#pragma once

#include <array>
#include <memory>

#include "core/device.hpp"
#include "kernels/step_types.hpp"

namespace lockstep {

/// Carries the results of recent steps to the host without making it wait.
class ResultRing {
 public:
  static constexpr Index kLength = 16;

  explicit ResultRing(Device& device);

  /// Queues the copy of a result from the device, and returns its ticket.
  Index push(const StepResult* result, Stream& stream);
  /// Waits for that copy alone. Throws if kLength later ones have been queued.
  StepResult read(Index ticket) const;

 private:
  Buffer results_;
  std::array<std::unique_ptr<Event>, kLength> arrived_;
  Index pushed_ = 0;
};

}  // namespace lockstep
