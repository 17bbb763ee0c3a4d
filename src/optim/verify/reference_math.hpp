#pragma once

#include <cfloat>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "core/dtype.hpp"
#include "kernels/step_types.hpp"

// The step once more, from its definition, in plain fp64. It shares the kernels' plain data but
// none of their code, down to the decoding of 16-bit numbers: a fault in shared code would cancel
// out.

namespace lockstep::reference {

/// The relative error of one fp32 operation.
inline constexpr double kRounding = 0x1p-24;
/// What underflow can lose, even where subnormal numbers are flushed to zero.
inline constexpr double kUnderflow = 2.0 * FLT_MIN;

std::vector<double> decode(std::span<const std::byte> bytes, DType dtype);
/// To nearest, ties to even.
double round_to(DType dtype, double value);

/// The right value, and how far from it correct rounding can take a result.
struct Expected {
  double value = 0;
  double tolerance = 0;

  /// A value that is not finite admits any other such, and nothing else.
  bool admits(double actual) const;
  /// Whether some value that it admits rounds to `actual` in `dtype`.
  bool admits_rounded(double actual, DType dtype) const;
  /// The same, where it may be rounded up or down.
  bool admits_neighbour(double actual, DType dtype) const;
};

template <class ExpectedAt>
std::vector<Expected> expect_each(std::size_t count, const ExpectedAt& expected_at) {
  std::vector<Expected> expected(count);
  for (std::size_t i = 0; i < count; ++i) expected[i] = expected_at(i);
  return expected;
}

/// How a transport comes to a sum. It adds in fp32, in any order.
struct SumPlan {
  /// Of what it delivers.
  DType dtype;
  Index terms;
  /// How many sums it rounds to that type: one, unless there are several rounds or groups.
  Index roundings = 1;
};

/// One element's sum over the ranks.
struct RankSum {
  double sum = 0;
  double magnitudes = 0;

  void add(double term);
  Expected expected(const SumPlan& plan) const;
  /// Whether, in some order, a partial sum overflows.
  bool may_overflow(const SumPlan& plan) const;
};

double scheduled_rate(const Schedule& schedule, double lr, std::uint64_t updates);
double clip_factor(double norm, double max_norm);
/// How near the largest unscaled element is to being refused: above 1, the step is skipped.
double overflow_ratio(double largest, double clip, double limit);
/// The norm beyond which a step is a spike of so many `deviations`, or infinity.
double spike_threshold(std::span<const double> recent_norms, double deviations);
StepCounters counters_after(StepCounters before, SkipReason skip, double loss,
                            const LossScaling& scaling);

}  // namespace lockstep::reference
