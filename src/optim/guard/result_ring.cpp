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

ResultRing::ResultRing(Device& device, Index tensors)
    : tensors_(tensors), results_(device.allocate_pinned(kLength * slot_bytes())) {
  for (auto& event : arrived_) event = device.create_event();
}

StepResult* ResultRing::slot_of(Index ticket) const {
  return reinterpret_cast<StepResult*>(results_.as<std::byte>() + ticket % kLength * slot_bytes());
}

Index ResultRing::push(const StepResult* result, Stream& stream) {
  stream.copy(slot_of(pushed_), result, slot_bytes());
  stream.record(*arrived_[pushed_ % kLength]);
  return pushed_++;
}

const StepResult* ResultRing::arrived(Index ticket) const {
  require<UsageError>(pushed_ - ticket <= kLength, "a report must be read within {} steps",
                      kLength);
  arrived_[ticket % kLength]->synchronize();
  return slot_of(ticket);
}

std::vector<double> ResultRing::read_norms(Index ticket) const {
  const auto* norms = reinterpret_cast<const double*>(arrived(ticket) + 1);
  return {norms, norms + tensors_};
}

}  // namespace lockstep
