#pragma once

#include <vector>

#include "core/param_access.hpp"
#include "kernels/backend.hpp"
#include "model/hf/model_source.hpp"

namespace lockstep {

/// A model's stored weights, for evaluation and sampling.
class FrozenWeights final : public ParamAccess {
 public:
  FrozenWeights(const Backend& backend, Stream& stream, const ModelSource& source, DType dtype);

  const Shape& shape(ParamId id) const override { return specs_[id].shape; }
  bool requires_grad(ParamId /*id*/) const override { return false; }
  GradientSlot gradient(ParamId id) override;
  void gradient_ready(ParamId id) override { gradient(id); }

 private:
  TensorView lend_weight(ParamId id) override {
    return specs_[id].view(buffers_[id].data(), dtype_);
  }

  std::vector<ParamSpec> specs_;
  DType dtype_;
  std::vector<Buffer> buffers_;
};

}  // namespace lockstep
