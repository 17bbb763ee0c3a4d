#include "model/layers/rotary.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <vector>

namespace lockstep {
namespace {

/// How much of a pair's frequency is slowed.
double yarn_share(const Rope& rope, Index pair, Index head_size) {
  const auto size = static_cast<double>(head_size);
  const auto pair_turning = [&](double turns) {
    return size *
           std::log(static_cast<double>(rope.original_context) / (2 * std::numbers::pi * turns)) /
           (2 * std::log(rope.theta));
  };
  const double fast = pair_turning(rope.beta_fast);
  const double slow = pair_turning(rope.beta_slow);
  const double first = std::max(rope.truncate ? std::floor(fast) : fast, 0.0);
  const double last = std::min(rope.truncate ? std::ceil(slow) : slow, size - 1);
  const double span = first == last ? 1e-3 : last - first;
  return std::clamp((static_cast<double>(pair) - first) / span, 0.0, 1.0);
}

// Frequencies and angles are rounded to fp32, as they were when the models were trained. At late
// positions, exact ones would differ from those in the fourth digit.
float frequency_of(const Rope& rope, Index pair, Index head_size) {
  const float exponent = static_cast<float>(2 * pair) / static_cast<float>(head_size);
  const float plain = 1 / std::pow(static_cast<float>(rope.theta), exponent);
  const float slowed = plain / static_cast<float>(rope.factor);
  if (rope.scaling == Rope::Scaling::yarn)
    return static_cast<float>(
        std::lerp(double{plain}, double{slowed}, yarn_share(rope, pair, head_size)));
  if (rope.scaling != Rope::Scaling::llama3) return slowed;
  const double turns = static_cast<double>(rope.original_context) * plain / (2 * std::numbers::pi);
  const double blend =
      (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor);
  return static_cast<float>(std::lerp(double{slowed}, double{plain}, std::clamp(blend, 0.0, 1.0)));
}

}  // namespace

double yarn_attention_factor(double factor, double weight) {
  return factor > 1 ? 1 + weight * std::log(factor) / 10 : 1;
}

TensorView RotaryAngles::table(const ForwardContext& context) {
  const Range wanted{context.first_position(), context.first_position() + context.batch.seq_len};
  if (table_.view.rows >= wanted.end) return table_.view.row_range(wanted);
  const auto positions = static_cast<Index>(std::bit_ceil(static_cast<std::uint64_t>(wanted.end)));
  const auto length =
      static_cast<float>(rope_.scaling == Rope::Scaling::yarn
                             ? rope_.attention_factor.value_or(yarn_attention_factor(rope_.factor))
                             : 1);
  const Index half = head_size_ / 2;
  std::vector<float> values(positions * head_size_);
  for (Index pair = 0; pair < half; ++pair) {
    const float frequency = frequency_of(rope_, pair, head_size_);
    for (Index position = 0; position < positions; ++position) {
      const float angle = static_cast<float>(position) * frequency;
      values[position * head_size_ + pair] = length * std::cos(angle);
      values[position * head_size_ + half + pair] = length * std::sin(angle);
    }
  }
  table_ = context.pool.take(DType::fp32, positions, head_size_, positions);
  context.stream.copy_now(table_.view.data, values.data(), table_.view.bytes());
  return table_.view.row_range(wanted);
}

Activation Rotary::rotated(const ForwardContext& context, Activation vectors, bool backward) const {
  Activation result = context.writable(std::move(vectors));
  context.ops.rotate({context.batch.seq_len, result.view.column_range({0, width_}),
                      angles_->table(context), backward, context.batch.documents},
                     context.stream);
  return result;
}

}  // namespace lockstep
