#pragma once

#include <cstdint>
#include <string_view>

#include "core/index.hpp"

namespace lockstep {

/// Models use the first three. fp64 carries the statistics that ranks agree on.
enum class DType : std::uint8_t { fp32, bf16, fp16, fp64 };

// Storage only: all arithmetic happens in fp32.
enum class BFloat16 : std::uint16_t {};
enum class Float16 : std::uint16_t {};

constexpr Index size_of(DType dtype) {
  switch (dtype) {
    case DType::fp32: return 4;
    case DType::fp64: return 8;
    default: return 2;
  }
}

constexpr std::string_view name_of(DType dtype) {
  switch (dtype) {
    case DType::fp32: return "fp32";
    case DType::bf16: return "bf16";
    case DType::fp16: return "fp16";
    default: return "fp64";
  }
}

/// Calls `visitor` with a value of the storage type of a model's `dtype`.
template <class Visitor>
void with_type(DType dtype, const Visitor& visitor) {
  switch (dtype) {
    case DType::bf16: return visitor(BFloat16{});
    case DType::fp16: return visitor(Float16{});
    default: return visitor(float{});
  }
}

}  // namespace lockstep
