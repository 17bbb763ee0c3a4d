#pragma once

#include <array>
#include <memory>
#include <vector>

#include "core/device.hpp"
#include "kernels/step_types.hpp"

namespace lockstep {

/// Carries the results of recent steps to the host without making it wait.
class ResultRing {
 public:
  static constexpr Index kLength = 16;

  ResultRing(Device& device, Index tensors);

  /// Of a StepResult, and behind it the norm of each tensor's gradient.
  Index slot_bytes() const { return Index{sizeof(StepResult)} + bytes_of<double>(tensors_); }

  /// Queues the copy of a result from the device, and returns its ticket.
  Index push(const StepResult* result, Stream& stream);
  /// Waits for that copy alone. Throws if kLength later ones have been queued.
  StepResult read(Index ticket) const { return *arrived(ticket); }
  std::vector<double> read_norms(Index ticket) const;

 private:
  StepResult* slot_of(Index ticket) const;
  const StepResult* arrived(Index ticket) const;

  Index tensors_;
  Buffer results_;
  std::array<std::unique_ptr<Event>, kLength> arrived_;
  Index pushed_ = 0;
};

}  // namespace lockstep
