#pragma once

#include <memory>
#include <utility>

#include "model/layers/layer.hpp"
#include "model/model_config.hpp"

namespace lockstep {

/// The cosines and sines of each position, which all of a model's blocks share.
class RotaryAngles {
 public:
  RotaryAngles(const Rope& rope, Index head_size) : rope_(rope), head_size_(head_size) {}

  /// The first pass, and any with longer sequences, waits for the stream.
  TensorView table(const Pass& pass);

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

  Activation forward(const Pass& pass, Activation input) override {
    return rotated(pass, std::move(input), false);
  }
  Activation backward(const Pass& pass, Activation output_grad) override {
    return rotated(pass, std::move(output_grad), true);
  }

 private:
  Activation rotated(const Pass& pass, Activation vectors, bool backward) const;

  std::shared_ptr<RotaryAngles> angles_;
  Index width_;
};

}  // namespace lockstep
