#pragma once

#include <cstdint>
#include <memory>

#include "lockstep/layers.hpp"

namespace lockstep::nn {

/// A sum suits steps that are weighted by a count.
enum class Total : std::uint8_t { mean, sum };

/// The base of the losses below: a layer from a prediction to an fp32 scalar on the device.
class Loss : public Layer {
 public:
  Loss(Loss&&) noexcept;
  ~Loss() override;

  /// For the forward passes that follow.
  void set_target(const Tensor& target);
  Tensor forward(const Tensor& prediction, Mode mode) final;
  /// The gradient of the loss times `scale`, such as ShardedAdamW::loss_scale().
  Tensor backward(const Tensor& scale) final;

 private:
  friend class CrossEntropy;
  friend class MeanSquaredError;
  enum class Kind : bool { squared_error, cross_entropy };
  Loss(const Context& context, Kind kind, Total total);

  class Impl;
  std::unique_ptr<Impl> impl_;
};

/// Over all elements. The target is on the device, and has the prediction's shape.
class MeanSquaredError final : public Loss {
 public:
  explicit MeanSquaredError(const Context& context, Total total = Total::mean)
      : Loss(context, Kind::squared_error, total) {}
};

/// Of logits [..., classes], against int32 labels [...] in host memory. A negative one is left out.
class CrossEntropy final : public Loss {
 public:
  explicit CrossEntropy(const Context& context, Total total = Total::mean)
      : Loss(context, Kind::cross_entropy, total) {}
};

}  // namespace lockstep::nn
