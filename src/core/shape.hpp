#pragma once

#include <string>

#include "core/tensor_view.hpp"
#include "lockstep/tensor.hpp"

namespace lockstep {

/// The product of the extents. Throws if one is negative, or if the bytes would not fit an Index.
Index element_count(const Shape& shape);
/// "[3, 4]"
std::string format_shape(const Shape& shape);
/// `data` as a matrix, whose columns are the last dimension.
TensorView matrix_view(void* data, DType dtype, const Shape& shape);
inline TensorView matrix_view(const Tensor& tensor) {
  return matrix_view(tensor.data, tensor.dtype, tensor.shape);
}

}  // namespace lockstep
