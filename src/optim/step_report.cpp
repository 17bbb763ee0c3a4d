#include "optim/step_report.hpp"

#include "core/error.hpp"

namespace lockstep {

ResultRing::ResultRing(Device& device)
    : results_(device.allocate_pinned(bytes_of<StepResult>(kLength))) {
  for (auto& event : arrived_) event = device.create_event();
}

Index ResultRing::push(const StepResult* result, Stream& stream) {
  const Index slot = pushed_ % kLength;
  stream.copy(results_.as<StepResult>() + slot, result, sizeof(StepResult));
  stream.record(*arrived_[slot]);
  return pushed_++;
}

StepResult ResultRing::read(Index ticket) const {
  require(pushed_ - ticket <= kLength, "a report must be read within {} steps", kLength);
  arrived_[ticket % kLength]->synchronize();
  return results_.as<StepResult>()[ticket % kLength];
}

}  // namespace lockstep
