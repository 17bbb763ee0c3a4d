#pragma once

#include <cstdint>

namespace lockstep {

/// Every size, count and offset. Signed, so that differences and loops hold no surprises.
using Index = std::int64_t;

/// Weights, gradients and activations use the first three; int32 is for tokens and labels; fp64 is
/// reserved.
enum class DType : std::uint8_t { fp32, bf16, fp16, fp64, int32 };

// Storage only: all arithmetic happens in fp32.
enum class BFloat16 : std::uint16_t {};
enum class Float16 : std::uint16_t {};

}  // namespace lockstep
