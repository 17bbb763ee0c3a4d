#pragma once

#include <cstddef>

#include "core/dtype.hpp"
#include "core/host_device.hpp"
#include "core/index.hpp"

namespace lockstep {

/// A row-major matrix in device memory that someone else owns. A flat array is one row.
struct TensorView {
  void* data = nullptr;
  DType dtype = DType::fp32;
  Index rows = 0;
  Index cols = 0;
  /// Unused elements after each row. There are none, unless an operation says that it takes them.
  Index padding = 0;

  constexpr Index size() const { return rows * cols; }
  constexpr Index bytes() const { return size() * size_of(dtype); }
  constexpr Index stride() const { return cols + padding; }
  constexpr bool is_given() const { return data != nullptr; }

  template <class T>
  LOCKSTEP_HOST_DEVICE T* as() const {
    return static_cast<T*>(data);
  }

  LOCKSTEP_HOST_DEVICE void* address_of(Index element) const {
    return as<std::byte>() + element * size_of(dtype);
  }

  TensorView elements(Range range) const {
    return {address_of(range.begin), dtype, 1, range.size()};
  }

  TensorView row_range(Range range) const {
    return {address_of(range.begin * stride()), dtype, range.size(), cols, padding};
  }

  TensorView column_range(Range range) const {
    return {address_of(range.begin), dtype, rows, range.size(), stride() - range.size()};
  }
};

inline TensorView flat_view(void* data, DType dtype, Index size) { return {data, dtype, 1, size}; }

}  // namespace lockstep
