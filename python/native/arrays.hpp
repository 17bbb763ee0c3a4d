#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "bindings.hpp"
#include "lockstep/error.hpp"
#include "lockstep/tensor.hpp"

// Between DLPack's arrays and Lockstep's, with no copy.

namespace lockstep::python {

/// Keeps its memory alive.
using Array = nb::ndarray<>;
using HostFloats = nb::ndarray<const float, nb::c_contig, nb::device::cpu>;
using ExportedFloats = nb::ndarray<nb::array_api, float>;

inline Tensor tensor_of(const Array& array) {
  using Code = nb::dlpack::dtype_code;
  const auto is_half = [&](Code code) {
    return array.dtype() == nb::dlpack::dtype{static_cast<std::uint8_t>(code), 16, 1};
  };
  if (array.dtype() != nb::dtype<float>() && !is_half(Code::Bfloat) && !is_half(Code::Float))
    throw TensorError("a tensor must be fp32, bf16 or fp16");
  const DType half = is_half(Code::Bfloat) ? DType::bf16 : DType::fp16;
  return {.data = array.data(),
          .dtype = array.dtype().bits == 16 ? half : DType::fp32,
          .shape = {array.shape_ptr(), array.shape_ptr() + array.ndim()},
          .strides = {array.stride_ptr(), array.stride_ptr() + array.ndim()}};
}

inline ExportedFloats export_floats(std::vector<float> values) {
  using Values = std::vector<float>;
  auto kept = std::make_unique<Values>(std::move(values));
  const nb::capsule owner(kept.get(), [](void* own) noexcept { delete static_cast<Values*>(own); });
  Values& owned = *kept.release();
  return {owned.data(), {owned.size()}, owner};
}

inline ExportedFloats export_scalar(const Tensor& scalar, std::optional<int> gpu,
                                    nb::handle owner) {
  const int device = gpu ? nb::device::cuda::value : nb::device::cpu::value;
  return {scalar.data, {}, owner, {}, nb::dtype<float>(), device, gpu.value_or(0)};
}

}  // namespace lockstep::python
