#pragma once

#include <memory>

#include "core/error.hpp"
#include "cuda/cuda_device.hpp"
#include "kernels/model_ops.hpp"

namespace lockstep::cuda {

/// Attention in 16 bits that never stores the scores.
class FusedAttention : public Interface {
 public:
  /// Whether both passes can run at this shape. The answer for a shape never changes.
  virtual bool supports(const AttentionArgs& args) = 0;
  virtual void forward(const AttentionArgs& args, CudaStream& stream) = 0;
  virtual void backward(const AttentionBackwardArgs& args, CudaStream& stream) = 0;
};

/// cuDNN's. It tells `notify` of the first shape that it turns down. Throws if cuDNN cannot be
/// loaded, or if the build found none and linked no_cudnn.cpp.
std::unique_ptr<FusedAttention> make_fused_attention(const Notify& notify);

}  // namespace lockstep::cuda
