#include "model/layers/rotary.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <vector>

namespace lockstep {
namespace {

// Frequencies and angles are rounded to fp32, as they were when the models were trained. At late
// positions, exact ones would differ from those in the fourth digit.
float frequency_of(const Rope& rope, Index pair, Index head_size) {
  const float exponent = static_cast<float>(2 * pair) / static_cast<float>(head_size);
  const float plain = 1 / std::pow(static_cast<float>(rope.theta), exponent);
  const float slowed = plain / static_cast<float>(rope.factor);
  if (rope.scaling != Rope::Scaling::llama3) return slowed;
  const double turns = static_cast<double>(rope.original_context) * plain / (2 * std::numbers::pi);
  const double blend =
      (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor);
  return static_cast<float>(std::lerp(double{slowed}, double{plain}, std::clamp(blend, 0.0, 1.0)));
}

}  // namespace

TensorView RotaryAngles::table(const ForwardContext& context) {
  if (table_.view.rows >= context.batch.seq_len) return table_.view;
  const auto positions =
      static_cast<Index>(std::bit_ceil(static_cast<std::uint64_t>(context.batch.seq_len)));
  const Index half = head_size_ / 2;
  std::vector<float> values(positions * head_size_);
  for (Index pair = 0; pair < half; ++pair) {
    const float frequency = frequency_of(rope_, pair, head_size_);
    for (Index position = 0; position < positions; ++position) {
      const float angle = static_cast<float>(position) * frequency;
      values[position * head_size_ + pair] = std::cos(angle);
      values[position * head_size_ + half + pair] = std::sin(angle);
    }
  }
  table_ = context.pool.take(DType::fp32, positions, head_size_, positions);
  context.stream.copy_now(table_.view.data, values.data(), table_.view.bytes());
  return table_.view;
}

Activation Rotary::rotated(const ForwardContext& context, Activation vectors, bool backward) const {
  Activation result = context.writable(std::move(vectors));
  context.ops.rotate({context.batch.seq_len, result.view.column_range({0, width_}),
                      angles_->table(context), backward, context.batch.documents},
                     context.stream);
  return result;
}

}  // namespace lockstep
