#pragma once

#include <functional>
#include <memory>
#include <numeric>
#include <optional>
#include <ranges>
#include <type_traits>
#include <utility>
#include <vector>

#include "lockstep/detail.hpp"
#include "lockstep/types.hpp"

namespace lockstep {

using Shape = std::vector<Index>;

/// Describes an array in host or GPU memory; copying it copies no element. The call that takes it
/// checks it.
struct Tensor {
  void* data = nullptr;
  DType dtype = DType::fp32;
  /// Empty for a scalar.
  Shape shape{};
  /// In elements, if the array comes with them. They must be those of a dense, row-major one.
  Shape strides{};
  /// How many elements there is room for, if that is known.
  std::optional<Index> capacity{};
  bool read_only = false;

  /// Set if Lockstep made the memory, which then lasts until the last copy of this is gone.
  std::shared_ptr<const detail::Buffer> memory{};

  /// The number of elements.
  Index size() const {
    return std::reduce(shape.begin(), shape.end(), Index{1}, std::multiplies());
  }
};

/// Specialize it to view() arrays of another type, such as CUDA's __half.
template <class T>
struct DTypeOf;
template <>
struct DTypeOf<float> : std::integral_constant<DType, DType::fp32> {};
template <>
struct DTypeOf<BFloat16> : std::integral_constant<DType, DType::bf16> {};
template <>
struct DTypeOf<Float16> : std::integral_constant<DType, DType::fp16> {};
template <>
struct DTypeOf<std::int32_t> : std::integral_constant<DType, DType::int32> {};

template <class Pointer>
  requires std::is_pointer_v<Pointer>
Tensor view(const Pointer& data, const Shape& shape) {
  using T = std::remove_pointer_t<Pointer>;
  using Element = std::remove_const_t<T>;
  return {.data = const_cast<Element*>(data),
          .dtype = DTypeOf<Element>::value,
          .shape = shape,
          .read_only = std::is_const_v<T>};
}

/// Of a vector, array or span, which is then checked to have room for the shape.
template <std::ranges::contiguous_range Range>
  requires std::ranges::borrowed_range<Range>
Tensor view(Range&& values, const Shape& shape) {
  Tensor tensor = view(std::ranges::data(values), shape);
  tensor.capacity = std::ranges::ssize(values);
  return tensor;
}

/// With one dimension.
template <std::ranges::contiguous_range Range>
  requires std::ranges::borrowed_range<Range>
Tensor view(Range&& values) {
  return view(values, {std::ranges::ssize(values)});
}

}  // namespace lockstep
