#pragma once

#include <array>
#include <cstddef>
#include <limits>
#include <vector>

#include "core/tensor_view.hpp"

// Numbers for checks, in fp64 on the host. Nothing here uses a kernel.

namespace lockstep::doctor {

using Values = std::vector<double>;

inline constexpr std::array kAllDTypes{DType::fp32, DType::bf16, DType::fp16};
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
inline constexpr double kInf = std::numeric_limits<double>::infinity();

/// Normal values that `dtype` holds exactly.
Values random_values(Index count, Index seed, DType dtype = DType::fp32, double deviation = 1);
/// Whole numbers from -largest to largest, whose short sums are exact in any dtype.
Values small_integers(Index count, Index seed, int largest = 8);

std::vector<std::byte> encode(const Values& values, DType dtype);
/// Of host memory.
Values values_of(TensorView view);

double norm_of(const Values& values);
/// The relative error of one rounding.
double rounding_of(DType dtype);
/// NaN is within any distance of NaN, and of nothing else.
bool is_within(double actual, double expected, double tolerance);

}  // namespace lockstep::doctor
