#pragma once

#include <optional>

#include "lockstep/options.hpp"
#include "model/model_config.hpp"
#include "optim/layout/param_layout.hpp"
#include "runtime/runtime.hpp"

// How much work a step is, by counting and not by timing.

namespace lockstep {

/// Of forward and backward, for one token.
struct TokenFlops {
  double matmuls;
  /// Over the whole square of scores, as PaLM's utilisation counts it. Causal kernels do about
  /// half.
  double attention;

  double total() const { return matmuls + attention; }
};

TokenFlops flops_per_token(const ModelConfig& config, Index seq_len);

/// What one rank hands to the others in a step, by any transport.
struct Traffic {
  double gradient_bytes = 0;
  double weight_bytes = 0;
  /// Of gradients, between groups.
  double replica_bytes = 0;
  /// Collectives: a round's, and the all-gather's.
  Index buckets;
  Index rounds;

  double bytes() const { return gradient_bytes + weight_bytes + replica_bytes; }
};

Traffic traffic_of(const ParamLayout& layout, const Options& options, bool shares_weights);

/// Of this rank's device: measured on the CPU, and from the data sheets for the GPUs that are
/// known.
std::optional<double> peak_flops(const Runtime& runtime, DType dtype);

}  // namespace lockstep
