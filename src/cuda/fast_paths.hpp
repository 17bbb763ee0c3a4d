#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "kernels/model_ops.hpp"

namespace lockstep::cuda {

/// What NVIDIA's libraries can do in one kernel, and a plain twin in several.
enum class FastPath : std::uint8_t { bias, gelu, gelu_gradient, attention };

inline constexpr std::array kFastPaths{FastPath::bias, FastPath::gelu, FastPath::gelu_gradient,
                                       FastPath::attention};

const char* describe(FastPath path);

/// The fast path that a product's epilogue would take.
FastPath fast_path_of(const MatmulArgs& args);

/// Runs, through `ops` and on a small fixed input, the operation that `path` speeds up. Returns all
/// that it wrote.
std::vector<std::vector<float>> probe(FastPath path, DType dtype, ModelOps& ops, Device& device,
                                      Stream& stream);

/// Whether two such results differ by no more than the rounding of `dtype` explains.
bool agree(const std::vector<std::vector<float>>& fast,
           const std::vector<std::vector<float>>& plain, DType dtype);

}  // namespace lockstep::cuda
