#pragma once

#include "kernels/cuda/cublas_lt.hpp"

namespace lockstep::cuda {

/// Attention by batched fp32 matmuls, for any shape and dtype. It stores the scores of a few heads
/// at a time, and backward works them out again, so it has no use for `log_sum_exp`.
class PlainAttention {
 public:
  /// `scratch_elements` limits how many heads are taken at once, down to those of one key.
  explicit PlainAttention(CublasLt& cublas, Index scratch_elements = Index{1} << 26)
      : cublas_(cublas), scratch_elements_(scratch_elements) {}

  void forward(const AttentionArgs& args, CudaStream& stream) const;
  void backward(const AttentionBackwardArgs& args, CudaStream& stream) const;

 private:
  CublasLt& cublas_;
  Index scratch_elements_;
};

}  // namespace lockstep::cuda
