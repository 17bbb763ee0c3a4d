#pragma once

#include <memory>

#include "optim/store/element_array.hpp"

namespace lockstep {

/// Where this rank's gradients of a segment lie before they are reduced. Calls without a stream
/// work in the order of the compute stream.
class GradStore : public Interface {
 public:
  virtual const ElementArray& array() const = 0;

  /// A bucket as one array for a collective. A store that must copy it writes `dtype`.
  virtual TensorView pack(Range bucket, DType dtype, Stream& stream) = 0;
  /// The way back, for what pack() returned.
  virtual void unpack(TensorView packed, Range bucket, Stream& stream) = 0;

  // A bucket's gradients are there between these two, and in a store with no pool always.
  virtual void claim(Index /*bucket*/) {}
  virtual void release(Index /*bucket*/, Stream& /*reducing*/) {}

  /// Where a gradient of Owner::caller_per_step lies from now on.
  virtual void lend(ParamId /*id*/, void* /*address*/) {}
  /// Makes a gradient count as zeros, without writing the caller's memory.
  virtual void mark_missing(ParamId id) = 0;
  /// Once all buckets have been reduced.
  virtual void clear_missing() {}
  virtual void zero() = 0;
};

inline bool has_pooled_gradients(const Format& format, int stage) {
  return stage >= 2 && !format.frozen() && format.gradients == Owner::optimizer;
}

/// Collective.
std::unique_ptr<GradStore> make_grad_store(const StoreContext& context, const Segment& segment);

}  // namespace lockstep
