#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "comm/host_group.hpp"
#include "core/device.hpp"

namespace lockstep {

/// A segment of shared memory for each rank of a group on one host. A rank writes its own, which
/// starts as zeros, and reads the others'.
///
/// It uses POSIX shared memory and not MPI_Win_allocate_shared, which hangs when /dev/shm is short
/// and is freed by a collective, a thing that no destructor may risk.
class SharedWindow {
 public:
  /// With `one_for_all`, only the group's first rank has a segment, and all of them may write it.
  enum class Segments : bool { one_each, one_for_all };

  /// Collective over the whole world, in which each rank names its own `group`. If any rank cannot
  /// have its segment, all throw an error that reaches all ranks.
  SharedWindow(const HostGroup& world, std::span<const int> group, Index bytes,
               Segments segments = Segments::one_each);

  /// Null for a rank outside the group.
  std::byte* segment(int rank) const { return segments_[rank].as<std::byte>(); }
  Index bytes() const { return bytes_; }
  bool is_common() const { return is_common_; }

 private:
  std::vector<Buffer> segments_;
  Index bytes_;
  bool is_common_;
};

}  // namespace lockstep
