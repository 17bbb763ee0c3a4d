#pragma once

#include <array>
#include <string_view>

#include "study/prediction.hpp"

namespace lockstep {

/// From NVIDIA's data sheets, for the SXM part in a host of eight, with a network port for each.
struct GpuSheet {
  std::string_view name;
  /// Dense TFLOP/s.
  double fp32_tflops;
  double tflops_in_16_bits;
  double memory_gbs;
  double memory_gib;
  /// One way.
  double nvlink_gbs;
  double network_gbs;

  /// With the shares of those figures that real work reaches; docs/scaling.md lists them.
  Machine machine(DType dtype) const;
};

inline constexpr std::array kGpuSheets{GpuSheet{"a100", 19.5, 312, 2039, 80, 300, 25},
                                       GpuSheet{"h100", 67, 989, 3350, 79.6, 450, 50},
                                       GpuSheet{"h200", 67, 989, 4800, 140.4, 450, 50}};

}  // namespace lockstep
