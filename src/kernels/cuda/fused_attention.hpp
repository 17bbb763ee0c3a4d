#pragma once

#include <memory>
#include <string>

#include "core/cuda/cuda_device.hpp"
#include "core/error.hpp"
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
std::unique_ptr<FusedAttention> make_fused_attention(bool deterministic, const Notify& notify);

/// A GPU that need not be there.
struct DescribedGpu {
  /// Such as 90.
  int architecture;
  /// Its properties, as cuDNN serializes them.
  std::string json;
};

/// Builds the plans of both passes as they would be built there, and returns the bytes of the
/// larger workspace. It reads only the shapes of `args`. Throws if cuDNN has no engine for them.
Index plan_fused_attention(const AttentionArgs& args, bool deterministic, const DescribedGpu& gpu);

}  // namespace lockstep::cuda
