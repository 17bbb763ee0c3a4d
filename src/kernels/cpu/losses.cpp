#include "kernels/cpu/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/losses.cpp"
#include <hwy/foreach_target.h>

#include <cmath>
#include <cstring>
#include <limits>
#include <vector>

#include "kernels/cpu/kernels.hpp"
#include "kernels/cpu/simd-inl.hpp"
#include "kernels/cpu/threads.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

/// Returns the row's loss, and replaces its logits by their gradient if that is wanted.
float cross_entropy_of_row(const CrossEntropyArgs& args, Index row) {
  constexpr float kLowest = -std::numeric_limits<float>::infinity();
  const Range all{0, args.logits.cols};
  const Token target = args.targets[row];
  if (target < 0) {
    const TensorView logits = args.logits.row_range({row, row + 1});
    if (args.loss_scale != nullptr) std::memset(logits.data, 0, logits.bytes());
    return 0;
  }

  float* values = thread_scratch(all.end);
  widen(args.logits, row * args.logits.stride(), all.end, values);
  Vec highest = splat(kLowest);
  for_each_vector(all, [&](Index i, auto lanes) HWY_ATTR {
    highest = hn::Max(highest, lanes.padded(lanes.get(values + i), kLowest));
  });
  const float peak = max_of(highest);
  const float target_gap = peak - values[target];

  // In stretches, since one fp32 sum over a whole vocabulary would drop its small terms.
  constexpr Index kStretch = 256;
  double exact_total = 0;
  for (Index stretch = 0; stretch < ceil_div(all.end, kStretch); ++stretch) {
    Vec sums = zeros();
    for_each_vector(piece_of(all, kStretch, stretch), [&](Index i, auto lanes) HWY_ATTR {
      const Vec odds = lanes.padded(exponential(lanes.get(values + i) - splat(peak)), 0);
      lanes.put(odds, values + i);
      sums += odds;
    });
    exact_total += sum_of(sums);
  }
  const auto total = static_cast<float>(exact_total);

  if (args.loss_scale != nullptr) {
    values[target] -= total;
    const Vec factor = splat(*args.loss_scale * (args.token_weight / total));
    for_each_vector(all, [&](Index i, auto lanes)
                             HWY_ATTR { lanes.put(lanes.get(values + i) * factor, values + i); });
    narrow(values, args.logits, row * args.logits.stride(), all.end);
  }
  return std::log(total) + target_gap;
}

void cross_entropy_simd(const CrossEntropyArgs& args, int threads) {
  thread_local std::vector<float> storage;
  std::vector<float>& losses = storage;  // The other threads must see this thread's.
  losses.resize(args.logits.rows);
  parallel_ranges(threads, args.logits.rows, rows_per_task(args.logits.cols), [&](Range rows) {
    for (Index row = rows.begin; row < rows.end; ++row)
      losses[row] = cross_entropy_of_row(args, row);
  });
  for (Index row = 0; row < args.logits.rows; ++row) {
    args.tally->loss += losses[row];
    args.tally->count += args.targets[row] < 0 ? 0 : 1;
  }
}

double squared_error_of(const SquaredErrorArgs& args, Range range) {
  float* errors = thread_scratch(2 * kElementsPerTask);
  float* targets = errors + kElementsPerTask;
  widen(args.prediction, range.begin, range.size(), errors);
  widen(args.target, range.begin, range.size(), targets);
  const float factor = args.loss_scale != nullptr ? 2 * *args.loss_scale : 0;
  double sum = 0;
  for (Index i = 0; i < range.size(); ++i) {
    const float error = errors[i] - targets[i];
    sum += double{error} * error;
    errors[i] = factor * error;
  }
  if (args.loss_scale != nullptr) narrow(errors, args.grad, range.begin, range.size());
  return sum;
}

void squared_error_simd(const SquaredErrorArgs& args, int threads) {
  const Index size = args.prediction.size();
  std::vector<double> sums(ceil_div(size, kElementsPerTask));
  parallel_ranges(threads, size, kElementsPerTask, [&](Range range) {
    sums[range.begin / kElementsPerTask] = squared_error_of(args, range);
  });
  for (const double sum : sums) args.tally->loss += sum;
  args.tally->count += static_cast<double>(size);
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(cross_entropy_simd);
HWY_EXPORT(squared_error_simd);

void squared_error(const SquaredErrorArgs& args, int threads) {
  HWY_DYNAMIC_DISPATCH(squared_error_simd)(args, threads);
}

void cross_entropy(const CrossEntropyArgs& args, int threads) {
  HWY_DYNAMIC_DISPATCH(cross_entropy_simd)(args, threads);
}

}  // namespace lockstep::cpu
#endif
