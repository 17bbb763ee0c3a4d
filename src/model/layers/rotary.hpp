#pragma once

#include <memory>
#include <utility>

#include "lockstep/rope.hpp"
#include "model/layers/layer.hpp"

namespace lockstep {

/// What YaRN multiplies queries and keys by, unless it is told.
double yarn_attention_factor(double factor, double weight = 1);

/// The cosines and sines of each position, which all of a model's blocks share.
class RotaryAngles {
 public:
  RotaryAngles(const Rope& rope, Index head_size) : rope_(rope), head_size_(head_size) {}

  /// The first micro-batch, and any with longer sequences, waits for the stream.
  TensorView table(const ForwardContext& context);

 private:
  Rope rope_;
  Index head_size_;
  Activation table_;
};

/// Rotates the first `width` columns of its input: the queries and keys, but not the values.
class Rotary final : public Layer {
 public:
  Rotary(std::shared_ptr<RotaryAngles> angles, Index width)
      : angles_(std::move(angles)), width_(width) {}

  Activation forward(const ForwardContext& context, Activation input) override {
    return rotated(context, std::move(input), false);
  }
  Activation backward(const ForwardContext& context, Activation output_grad) override {
    return rotated(context, std::move(output_grad), true);
  }

 private:
  Activation rotated(const ForwardContext& context, Activation vectors, bool backward) const;

  std::shared_ptr<RotaryAngles> angles_;
  Index width_;
};

}  // namespace lockstep
