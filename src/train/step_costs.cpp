#include "train/step_costs.hpp"

#include <array>
#include <string_view>

#include "kernels/cpu/kernels.hpp"

namespace lockstep {

TokenFlops flops_per_token(const ModelConfig& config, Index seq_len) {
  const auto attended = static_cast<double>(config.layers * config.heads * config.head_size);
  return {6 * config.matrix_elements(), 12 * attended * static_cast<double>(seq_len)};
}

Traffic traffic_of(const ParamLayout& layout, const Options& options, bool shares_weights) {
  const bool is_ordered = options.reduction == Reduction::ordered;
  Traffic traffic{0, 0, layout.bucket_count(),
                  is_ordered ? ceil_div(options.micro_batches, layout.ranks()) : 1};
  for (const auto& [format, elements, buckets] : layout.segments()) {
    const Index others = elements.size() - elements.size() / layout.ranks();
    Index gradient = traffic.rounds * size_of(format.gradient_dtype);
    if (!options.sharded || options.reduction == Reduction::allreduce)
      gradient += size_of(is_ordered ? DType::fp32 : format.gradient_dtype);
    traffic.gradient_bytes += static_cast<double>(others) * static_cast<double>(gradient);
    if (options.sharded && !shares_weights)
      traffic.weight_bytes += static_cast<double>(others * size_of(format.weight_dtype));
  }
  return traffic;
}

std::optional<double> peak_flops(const Runtime& runtime, DType dtype) {
  const RankInfo& rank = runtime.ranks()[runtime.world().rank()];
  if (!runtime.on_gpu()) return rank.threads * cpu::peak_flops_of_a_core();

  /// Dense TFLOP/s. The first whose name fits counts.
  struct Gpu {
    std::string_view name;
    double fp32, tf32, sixteen_bits;
  };
  constexpr std::array kGpus{Gpu{"H100 PCIe", 51, 378, 756}, Gpu{"H100 NVL", 60, 417, 835},
                             Gpu{"H200 NVL", 60, 417, 835},  Gpu{"H100", 67, 494, 989},
                             Gpu{"H200", 67, 494, 989},      Gpu{"A100", 19.5, 156, 312}};
  for (const Gpu& gpu : kGpus) {
    if (rank.processor.find(gpu.name) == std::string::npos) continue;
    if (dtype != DType::fp32) return 1e12 * gpu.sixteen_bits;
    return 1e12 * (runtime.uses_tf32() ? gpu.tf32 : gpu.fp32);
  }
  return std::nullopt;
}

}  // namespace lockstep
