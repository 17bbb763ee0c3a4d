#include "core/shape.hpp"

#include <fmt/ranges.h>

#include "core/error.hpp"

namespace lockstep {

Index element_count(const Shape& shape) {
  constexpr Index kMostElements = Index{1} << 56;
  Index count = 1;
  for (const Index extent : shape) {
    if (extent < 0 || __builtin_mul_overflow(count, extent, &count) || count > kMostElements) {
      reject<TensorError>("the shape {} is negative or too large", format_shape(shape));
    }
  }
  return count;
}

std::string format_shape(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

TensorView matrix_view(void* data, DType dtype, const Shape& shape) {
  const Index cols = shape.empty() ? 1 : shape.back();
  return {data, dtype, cols == 0 ? 0 : element_count(shape) / cols, cols};
}

}  // namespace lockstep
