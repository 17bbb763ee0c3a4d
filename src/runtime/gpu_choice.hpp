#pragma once

#include <optional>
#include <string>

#include "comm/host_group.hpp"
#include "lockstep/world.hpp"

namespace lockstep {

struct GpuChoice {
  /// This rank's GPU, or nothing for the CPU.
  std::optional<int> ordinal;
  /// Whether any two ranks have the same.
  bool shared = false;
  /// Why `automatic` came to the CPU.
  std::string obstacle;
};

/// Collective. All ranks get a GPU or none does. Where only some could, or two would share one
/// unasked, all throw DeviceError.
GpuChoice choose_gpu(const HostGroup& world, const WorldOptions& options);

/// What the options ask for, by their context if they have one.
DeviceChoice wanted_device(const WorldOptions& options);

}  // namespace lockstep
