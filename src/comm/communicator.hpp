#pragma once

#include <string>

#include "core/device.hpp"
#include "core/tensor_view.hpp"

namespace lockstep {

/// In-place collectives on device memory, in the order of a stream. All ranks make the same calls
/// in the same order, on one stream at a time. Once a stream has passed a collective, its rank may
/// do with the memory as it likes.
///
/// `data` is cut into one equal piece per rank, so its size must be a multiple of the rank count.
class Communicator : public Interface {
 public:
  /// Memory that this transport moves fastest, though any device memory works. Collective. Every
  /// rank must pass a collective the same part of the same allocation.
  virtual Buffer allocate(Index bytes) = 0;

  /// Leaves each rank's own piece summed over the ranks, and its other pieces undefined.
  virtual void reduce_scatter(TensorView data, Stream& stream) = 0;
  /// Copies each rank's own piece to all ranks.
  virtual void all_gather(TensorView data, Stream& stream) = 0;
  /// Leaves the same sum, bit for bit, on all ranks.
  virtual void all_reduce(TensorView data, Stream& stream) = 0;

  /// How the data of the allocations so far will travel.
  virtual std::string transport() const = 0;
  virtual Index staging_bytes() const = 0;
};

}  // namespace lockstep
