#pragma once

#include <vector>

#include "comm/activity.hpp"
#include "optim/step_context.hpp"
#include "optim/verify/reference_math.hpp"

namespace lockstep {

/// Brings values to rank 0 for the reference check, by plain messages from the host.
class SampleSender {
 public:
  /// Small enough for the values, in fp64, to stay in the cache.
  static constexpr Index kLongestPiece = Index{1} << 16;

  explicit SampleSender(const StepContext& context)
      : world_(context.world), stream_(context.stream) {}

  /// The values that rank `source` has at `data`. Empty on any rank but 0.
  std::vector<double> fetch(int source, const void* data, DType dtype, Index count) {
    if (!world_.is_root() && world_.rank() != source) return {};
    const Index bytes = count * size_of(dtype);
    bytes_.resize(bytes);
    if (world_.rank() == source) stream_.copy_now(bytes_.data(), data, bytes);
    note_progress();
    if (!world_.is_root()) {
      world_.send(0, bytes_.data(), bytes);
      return {};
    }
    if (source != 0) world_.receive(source, bytes_.data(), bytes);
    return reference::decode(bytes_, dtype);
  }

 private:
  const HostGroup& world_;
  Stream& stream_;
  std::vector<std::byte> bytes_;
};

}  // namespace lockstep
