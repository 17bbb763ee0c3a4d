#include "optim/guard/result_ring.hpp"

#include "core/error.hpp"

namespace lockstep {

const char* describe(SkipReason reason) {
  switch (reason) {
    case SkipReason::none: return "applied";
    case SkipReason::no_examples: return "no valid tokens or examples";
    case SkipReason::not_finite: return "gradient not finite";
    case SkipReason::too_large: return "gradient too large for fp32 state";
    case SkipReason::requested: return "a rank asked to skip";
    case SkipReason::spike: return "a spike in the gradient norm";
    default:
      return "the ranks differ in a rate, a gradient scale, a clipping limit, or in giving a count";
  }
}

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
  require<UsageError>(pushed_ - ticket <= kLength, "a report must be read within {} steps",
                      kLength);
  arrived_[ticket % kLength]->synchronize();
  return results_.as<StepResult>()[ticket % kLength];
}

}  // namespace lockstep
