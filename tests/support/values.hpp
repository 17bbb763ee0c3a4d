#pragma once

#include <gtest/gtest.h>

#include <array>
#include <cstddef>
#include <limits>
#include <vector>

#include "core/tensor_view.hpp"

// Numbers for tests, in fp64 on the host. Nothing here uses a kernel.

namespace lockstep::test {

using Values = std::vector<double>;

inline constexpr std::array kAllDTypes{DType::fp32, DType::bf16, DType::fp16};
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
inline constexpr double kInf = std::numeric_limits<double>::infinity();

/// Normal values that `dtype` holds exactly.
Values random_values(Index count, Index seed, DType dtype = DType::fp32, double deviation = 1);
/// Whole numbers from -8 to 8, whose sums are exact in any dtype.
Values small_integers(Index count, Index seed);

std::vector<std::byte> encode(const Values& values, DType dtype);
/// Of host memory.
Values values_of(TensorView view);

double norm_of(const Values& values);
/// norm(actual - expected) / norm(expected)
double relative_distance(const Values& actual, const Values& expected);
/// The relative error of one rounding.
double rounding_of(DType dtype);

/// Every element is within `absolute` plus `relative` times the expected one.
testing::AssertionResult are_close(const Values& actual, const Values& expected, double relative,
                                   double absolute = 0);

/// A matrix in host memory of exactly its size, so that a sanitizer sees any overrun.
class HostTensor {
 public:
  HostTensor(DType dtype, Index rows, Index cols, const Values& values)
      : bytes_(encode(values, dtype)), view_{bytes_.data(), dtype, rows, cols} {}
  /// Full of NaN, which shows wherever a kernel fails to write.
  HostTensor(DType dtype, Index rows, Index cols)
      : HostTensor(dtype, rows, cols, Values(rows * cols, kNan)) {}
  HostTensor(const HostTensor&) = delete;
  HostTensor(HostTensor&&) = default;

  TensorView view() const { return view_; }
  Values values() const { return values_of(view_); }

 private:
  std::vector<std::byte> bytes_;
  TensorView view_;
};

}  // namespace lockstep::test
