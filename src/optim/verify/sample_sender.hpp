#pragma once

#include <cstddef>
#include <vector>

#include "optim/step_context.hpp"

namespace lockstep {

/// Brings values to rank 0 for the reference check, by plain messages from the host: one rank after
/// the other, and many pieces to a message.
class SampleSender {
 public:
  explicit SampleSender(const StepContext& context)
      : world_(context.world), stream_(context.stream) {}

  /// Collective. Rank 0 calls `turn` for each of the first `count` ranks, and each of those for
  /// itself. Both must then make the same calls of fetch(), whatever the data says.
  template <class Turn>
  void for_each_rank(Index count, const Turn& turn) {
    for (source_ = 0; world_.is_root() && source_ < count; ++source_) turn(source_);
    if (world_.is_root() || world_.rank() >= count) return;
    source_ = world_.rank();
    turn(source_);
    flush();
  }

  /// So many values that the rank whose turn it is has there; zeros, if it has no such array.
  /// Empty on any rank but 0.
  std::vector<double> fetch(TensorView view, Index count);

 private:
  void flush();

  const HostGroup& world_;
  Stream& stream_;
  int source_ = 0;
  std::vector<std::byte> message_;
  /// On rank 0, how much of it has been used.
  Index used_ = 0;
};

}  // namespace lockstep
