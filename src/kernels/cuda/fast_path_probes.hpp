#pragma once

#include <compare>
#include <vector>

#include "kernels/model_ops.hpp"

namespace lockstep::cuda {

/// Runs, through `ops` and on a small fixed input, the operation that `path` speeds up. Returns all
/// that it wrote.
std::vector<std::vector<float>> probe(FastPath path, DType dtype, ModelOps& ops, Device& device,
                                      Stream& stream);

/// What limits attention, beside the causal edge.
struct AttentionMasks {
  bool documents = false;
  bool window = false;

  auto operator<=>(const AttentionMasks&) const = default;
};

/// The same, for attention with some of those.
std::vector<std::vector<float>> probe_attention(AttentionMasks masks, DType dtype, ModelOps& ops,
                                                Device& device, Stream& stream);

/// Whether two such results differ by no more than the rounding of `dtype` explains.
bool agree(const std::vector<std::vector<float>>& fast,
           const std::vector<std::vector<float>>& plain, DType dtype);

}  // namespace lockstep::cuda
