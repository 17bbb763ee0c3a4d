#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "comm/world.hpp"

namespace lockstep {

enum class DeviceChoice : std::uint8_t { automatic, cpu, cuda };

struct GpuChoice {
  /// This rank's GPU, or nothing for the CPU.
  std::optional<int> ordinal;
  /// Whether any two ranks have the same.
  bool shared = false;
  /// Why `automatic` came to the CPU.
  std::string obstacle;
};

/// Collective. All ranks get a GPU or none does. Where only some could, or two would share one
/// without `may_share`, all throw InputError.
GpuChoice choose_gpu(const World& world, DeviceChoice device, bool may_share);

}  // namespace lockstep
