#pragma once

#include <cstdint>
#include <optional>

#include "lockstep/types.hpp"

// The plain numbers of a step.

namespace lockstep {

enum class EpsilonForm : std::uint8_t {
  /// m' / (sqrt(v') + eps), with the bias-corrected moments, as in PyTorch.
  corrected,
  /// m / (sqrt(v) + eps), with both corrections folded into the rate: the Adam paper's efficient
  /// form.
  folded,
};

/// The defaults are PyTorch's. With no decay, it is plain Adam.
struct AdamW {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0.01;
  /// Divides by the largest v so far.
  bool amsgrad = false;
  bool maximize = false;
  EpsilonForm eps_form = EpsilonForm::corrected;

  bool operator==(const AdamW&) const = default;
};

/// How a group's parameters are updated.
enum class Rule : std::uint8_t {
  adamw,
  /// For matrices, as torch.optim.Muon with five iterations. These run in fp32 for fp32 weights,
  /// and else in bf16. Of AdamW's settings it reads `lr`, `weight_decay` and `maximize`.
  muon,
};

/// What multiplies Muon's orthogonalized update: PyTorch's `adjust_lr_fn`.
enum class MuonScaling : std::uint8_t {
  /// 0.2 sqrt(max(rows, columns)), with which AdamW's rate and decay carry over.
  match_rms_adamw,
  /// sqrt(max(1, rows / columns)), which is PyTorch's default.
  original,
};

/// wsd stays at the peak, and falls linearly over the last Schedule::decay_steps.
enum class ScheduleKind : std::uint8_t { constant, cosine, linear, wsd };

/// A factor on every rate, by the number of updates applied so far. After u of them it is
/// (u + 1) / warmup, until it is 1. It then falls to `floor`, which it reaches after `steps`.
struct Schedule {
  ScheduleKind kind = ScheduleKind::constant;
  Index warmup = 0;
  Index steps = 0;
  double floor = 0;
  /// For wsd. With 0, a fifth of the steps after the warm-up.
  Index decay_steps = 0;
};

/// What backward multiplies the loss by, so that fp16 gradients stay in range.
struct LossScaling {
  /// By default 1, or 65,536 if it is dynamic.
  std::optional<double> initial{};
  /// Halves the scale on a non-finite gradient, unless a tallied loss is so too, and doubles it
  /// after `growth_interval` clean steps.
  bool dynamic = false;
  Index growth_interval = 2000;
  double floor = 1;
  double ceiling = 0x1p24;
};

/// The summed loss of some examples or tokens, and how many of them counted.
struct LossTally {
  double loss = 0;
  double count = 0;
};

using LossAccumulator = LossTally;

enum class SkipReason : std::uint8_t {
  none,
  /// The counts of all ranks add up to 0.
  no_examples,
  /// The summed gradient holds a NaN or an infinity.
  not_finite,
  /// It is finite, but would overflow when unscaled, or when squared into v.
  too_large,
  /// Some rank asked for it.
  requested,
  /// The ranks set different rates or gradient scales, or only some gave a count.
  ranks_disagree,
  /// Its norm is far above the recent ones; see Options::skip_spikes.
  spike,
};

/// In a few words.
const char* describe(SkipReason reason);

/// All that the update of one tensor needs. With g = gradient * unscale * clip:
///   m = beta1 * m + rest1 * g
///   v = beta2 * v + rest2 * g * g
///   w = decay * w - step_size * m / (sqrt(v) * v_correction + eps)
/// Only the product of `unscale` and `clip` has a meaning: they share it so that neither
/// underflows.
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
