#pragma once

#include <vector>

#include "core/device_array.hpp"
#include "optim/store/storage.hpp"

namespace lockstep {

/// Finds a rank that computes wrongly, from a micro-batch that all ranks compute. Each keeps a
/// checksum of its gradients on its device.
class GradientAudit {
 public:
  explicit GradientAudit(const Storage& storage);

  /// In the compute stream's order, and in the same order on all ranks.
  void add(Index bucket);
  /// Collective, and starts the next checksum. Returns the ranks that differ from the largest party
  /// that agrees; or all, if two parties tie.
  std::vector<int> find_odd_ranks();

 private:
  const Storage& storage_;
  const StoreContext& context_;
  DeviceArray<std::uint64_t> words_;
};

}  // namespace lockstep
