#pragma once

#include <string>
#include <string_view>

#include "core/index.hpp"
#include "lockstep/error.hpp"

// A switch over DType has no default, so that the compiler names each one that a new type needs.

namespace lockstep {

constexpr Index size_of(DType dtype) {
  switch (dtype) {
    case DType::fp32:
    case DType::int32: return 4;
    case DType::fp64: return 8;
    case DType::bf16:
    case DType::fp16: return 2;
  }
  return 0;
}

constexpr std::string_view name_of(DType dtype) {
  switch (dtype) {
    case DType::fp32: return "fp32";
    case DType::bf16: return "bf16";
    case DType::fp16: return "fp16";
    case DType::fp64: return "fp64";
    case DType::int32: return "int32";
  }
  return "an unknown type";
}

constexpr bool is_model_dtype(DType dtype) { return dtype <= DType::fp16; }

[[noreturn]] inline void reject_dtype(DType dtype) {
  throw Error(std::string("this operation cannot take ").append(name_of(dtype)));
}

/// Calls `visitor` with a value of the storage type of a model's `dtype`.
template <class Visitor>
void with_type(DType dtype, const Visitor& visitor) {
  switch (dtype) {
    case DType::bf16: return visitor(BFloat16{});
    case DType::fp16: return visitor(Float16{});
    case DType::fp32: return visitor(float{});
    case DType::fp64:
    case DType::int32: break;
  }
  reject_dtype(dtype);
}

/// The same for a type that an optimizer's moments may have.
template <class Visitor>
void with_moment_type(DType dtype, const Visitor& visitor) {
  if (dtype == DType::fp32) return visitor(float{});
  if (dtype == DType::bf16) return visitor(BFloat16{});
  reject_dtype(dtype);
}

}  // namespace lockstep
