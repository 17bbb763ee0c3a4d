#pragma once

#include <vector>

#include "core/param_access.hpp"
#include "model/hf/model_source.hpp"

namespace lockstep {

/// A model's stored weights in fp32, for evaluation and sampling.
class FrozenWeights final : public ParamAccess {
 public:
  FrozenWeights(Device& device, Stream& stream, const ModelSource& source);

  const Shape& shape(ParamId id) const override { return specs_[id].shape; }
  bool requires_grad(ParamId /*id*/) const override { return false; }
  GradientSlot gradient(ParamId id) override;
  void gradient_ready(ParamId id) override { gradient(id); }

 private:
  TensorView lend_weight(ParamId id) override {
    return specs_[id].view(buffers_[id].data(), DType::fp32);
  }

  std::vector<ParamSpec> specs_;
  std::vector<Buffer> buffers_;
};

}  // namespace lockstep
