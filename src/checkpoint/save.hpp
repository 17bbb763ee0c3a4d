#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "checkpoint/manifest.hpp"
#include "checkpoint/tensor_writer.hpp"

namespace lockstep {

using detail::PlannedSave;

/// A checkpoint that has yet to be written. It reads the optimizer's state as it writes, unless it
/// has taken a snapshot; then it needs neither the optimizer nor the device any more.
class detail::PlannedSave {
 public:
  PlannedSave(const StateView& view, std::filesystem::path target, checkpoint::Manifest manifest,
              std::string_view extra);

  checkpoint::TensorWriter& tensors() { return tensors_; }
  /// Collective over `world`, which has the optimizer's ranks. Rank 0 calls `may_publish`, which
  /// can still throw, just before the checkpoint appears.
  void write(const HostGroup& world, const std::function<void()>& may_publish = [] {});

 private:
  std::filesystem::path target_;
  checkpoint::Manifest manifest_;
  std::string extra_;
  checkpoint::TensorWriter tensors_;
};

namespace checkpoint {

/// Collective. `settings` are those that the optimizer has now.
std::unique_ptr<PlannedSave> plan_save(const StateView& view, const std::filesystem::path& path,
                                       const Settings& settings, std::string_view extra);

}  // namespace checkpoint

}  // namespace lockstep
