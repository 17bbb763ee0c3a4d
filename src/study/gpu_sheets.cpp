#include "study/gpu_sheets.hpp"

#include <algorithm>

namespace lockstep {

Machine GpuSheet::machine(DType dtype) const {
  // Large matmuls are held back by the power limit.
  constexpr double kMatmulShare = 0.7;
  constexpr double kCopyShare = 0.9;
  constexpr double kLinkShare = 0.8;
  constexpr double kGibOfContextAndNccl = 2;
  return {.is_gpu = true,
          .flops = 1e12 * kMatmulShare * (dtype == DType::fp32 ? fp32_tflops : tflops_in_16_bits),
          .memory_rate = 1e9 * kCopyShare * memory_gbs,
          .link_rate = 1e9 * kLinkShare * nvlink_gbs,
          // NCCL's rings leave a host by all of its ports at once.
          .network_rate = 1e9 * kLinkShare * std::min(nvlink_gbs, 8 * network_gbs),
          .gpu_bytes = 0x1p30 * (memory_gib - kGibOfContextAndNccl)};
}

}  // namespace lockstep
