#include "train/step_costs.hpp"

#include <algorithm>
#include <array>
#include <string_view>

#include "kernels/cpu/kernels.hpp"
#include "optim/option_checks.hpp"

namespace lockstep {

TokenFlops flops_per_token(const ModelConfig& config, Index seq_len) {
  Index seen = 0;
  for (Index layer = 0; layer < config.layers; ++layer)
    seen += config.window_of(layer) > 0 ? std::min(seq_len, config.window_of(layer)) : seq_len;
  // A frozen matrix has no gradient to compute, and its adapter is too small to count.
  return {(config.lora.is_on() ? 4 : 6) * config.matrix_elements(),
          12 * static_cast<double>(config.heads * config.head_size) * static_cast<double>(seen)};
}

Traffic traffic_of(const ParamLayout& layout, const Options& options, bool shares_weights) {
  const int stage = zero_stage(options);
  const int groups = layout.all_ranks() / layout.ranks();
  Traffic traffic{.buckets = layout.bucket_count(),
                  .rounds = ceil_div(term_count(options, layout.all_ranks()), layout.all_ranks())};
  const auto rounds = static_cast<double>(traffic.rounds);
  for (const auto& [format, elements, buckets] : layout.segments()) {
    const Index shard = elements.size() / layout.ranks();
    const auto others = static_cast<double>(elements.size() - shard);
    const auto gradient = static_cast<double>(size_of(format.gradient_dtype));
    if (format.frozen()) {
      if (stage == 3)
        traffic.weight_bytes +=
            2 * rounds * others * static_cast<double>(size_of(format.weight_dtype));
      continue;
    }
    traffic.gradient_bytes += rounds * others * gradient;
    if (stage == 0 || options.reduction == Reduction::allreduce)
      traffic.gradient_bytes +=
          others * (options.reduction == Reduction::ordered ? sizeof(float) : gradient);
    traffic.replica_bytes +=
        rounds * 2 * static_cast<double>(shard) * gradient * (groups - 1) / groups;
    // Stage 3 all-gathers for forward and again for backward, but for the few units that stay.
    const double all_gathers =
        stage == 3 ? 2 * rounds : static_cast<double>(stage > 0 && !shares_weights);
    traffic.weight_bytes +=
        all_gathers * others * static_cast<double>(size_of(format.weight_dtype));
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
