#pragma once

#include <gtest/gtest.h>

#include <cstddef>
#include <vector>

#include "doctor/values.hpp"

namespace lockstep::test {

using namespace doctor;

/// norm(actual - expected) / norm(expected)
double relative_distance(const Values& actual, const Values& expected);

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
