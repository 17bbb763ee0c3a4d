#pragma once

#include <vector>

#include "core/param_access.hpp"
#include "model/hf/model_source.hpp"

namespace lockstep {

/// A model's stored weights in fp32, for passes that do not train.
class FrozenWeights final : public Parameters {
 public:
  FrozenWeights(Device& device, Stream& stream, const ModelSource& source);

  TensorView weight(ParamId id) override {
    return specs_[id].view(buffers_[id].data(), DType::fp32);
  }
  GradientSlot gradient(ParamId id) override;
  void finish_gradient(ParamId id) override { gradient(id); }

 private:
  std::vector<ParamSpec> specs_;
  std::vector<Buffer> buffers_;
};

}  // namespace lockstep
