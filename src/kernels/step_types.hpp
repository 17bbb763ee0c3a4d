#pragma once

#include <cstdint>

#include "core/index.hpp"

// The plain data of a step. It lives in device memory, so that the host need not wait for it.

namespace lockstep {

/// The unit of ownership and of the norm. Every tensor starts on a block.
inline constexpr Index kBlockSize = 4096;

struct Block {
  std::int32_t tensor = 0;
  /// Elements in use. The rest of the block is padding, which no kernel reads.
  std::int32_t length = 0;
};

/// In fp64 the square of any fp32 value is exact, so `sum_squares` neither overflows nor
/// underflows, and is finite exactly when the whole block is.
struct BlockStats {
  double sum_squares = 0;
  double largest = 0;
};

enum class ScheduleKind : std::uint8_t { constant, cosine, linear, wsd };

/// The learning rate, by the number of updates applied so far.
struct Schedule {
  ScheduleKind kind = ScheduleKind::constant;
  double lr = 1e-3;
  double min_lr = 0;
  Index warmup = 0;
  /// The update count at which the decay reaches `min_lr`.
  Index steps = 0;
};

struct LossScaling {
  double initial = 1;
  /// Halve the scale on a non-finite gradient, and double it after `growth_interval` clean steps.
  bool dynamic = false;
  Index growth_interval = 2000;
  double floor = 1;
  double ceiling = 0x1p24;
};

struct AdamWOptions {
  Schedule schedule{};
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0.01;
  /// The largest global L2 norm, or 0 for no clipping.
  double max_norm = 0;
  LossScaling loss_scaling{};
};

/// What carries over from step to step, beside the tensors.
struct StepCounters {
  std::uint64_t updates = 0;
  std::uint64_t skips = 0;
  std::uint64_t skips_in_a_row = 0;
  /// Updates since the loss scale last moved.
  Index clean_steps = 0;
  float loss_scale = 1;
};

enum class SkipReason : std::uint8_t {
  none,
  no_tokens,
  /// The summed gradient holds a NaN or an infinity.
  not_finite,
  /// It is finite, but would overflow when unscaled, or when squared into v.
  too_large,
};

constexpr const char* describe(SkipReason reason) {
  switch (reason) {
    case SkipReason::none: return "applied";
    case SkipReason::no_tokens: return "no valid tokens";
    case SkipReason::not_finite: return "gradient not finite";
    default: return "gradient too large for fp32 state";
  }
}

struct StepResult {
  /// The mean per valid token, and their number. Both are 0 if tokens are not counted.
  double loss = 0;
  double tokens = 0;
  /// Unscaled, before clipping.
  double grad_norm = 0;
  double clip_factor = 1;
  double lr = 0;
  /// The scale that this step's gradients carried.
  double loss_scale = 1;
  SkipReason skip = SkipReason::none;
  /// The first tensor to blame for the skip, or -1.
  std::int32_t bad_tensor = -1;
  std::uint64_t skips_in_a_row = 0;

  constexpr bool skipped() const { return skip != SkipReason::none; }
};

/// All that the update of one tensor needs. With g = gradient * unscale * clip:
///   m = beta1 * m + rest1 * g
///   v = beta2 * v + rest2 * g * g
///   w = decay * w - step_size * m / (sqrt(v) * v_correction + eps)
struct UpdateCoefficients {
  /// False leaves the tensor untouched.
  bool active = false;
  float unscale = 1;
  float clip = 1;
  float beta1 = 0;
  float rest1 = 0;
  float beta2 = 0;
  float rest2 = 0;
  float decay = 1;
  float step_size = 0;
  float v_correction = 1;
  float eps = 0;
};

}  // namespace lockstep
