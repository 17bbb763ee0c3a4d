#pragma once

#include <cstddef>

#include "core/dtype.hpp"
#include "core/index.hpp"

namespace lockstep {

/// A dense row-major matrix in device memory that someone else owns. A flat array is one row.
struct TensorView {
  void* data = nullptr;
  DType dtype = DType::fp32;
  Index rows = 0;
  Index cols = 0;

  Index size() const { return rows * cols; }
  Index bytes() const { return size() * size_of(dtype); }

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }

  void* address_of(Index element) const { return as<std::byte>() + element * size_of(dtype); }

  TensorView elements(Range range) const {
    return {address_of(range.begin), dtype, 1, range.size()};
  }

  TensorView row_range(Range range) const {
    return {address_of(range.begin * cols), dtype, range.size(), cols};
  }
};

inline TensorView flat_view(void* data, DType dtype, Index size) { return {data, dtype, 1, size}; }

}  // namespace lockstep
