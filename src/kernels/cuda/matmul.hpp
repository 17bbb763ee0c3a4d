#pragma once

#include "kernels/cuda/cublas_lt.hpp"

namespace lockstep::cuda {

/// ModelOps::matmul. A bias, a GELU or a bias's gradient rides on cuBLASLt's kernel if its fast
/// path is on and there is such a kernel, and otherwise takes one of ours.
class Matmul {
 public:
  Matmul(CublasLt& cublas, FastPathTable& paths) : cublas_(cublas), paths_(paths) {}

  void run(const MatmulArgs& args, CudaStream& stream);

 private:
  bool try_fused(FastPath path, const MatmulArgs& args, CudaStream& stream);
  bool try_fused_bias_gradient(const MatmulArgs& args, CudaStream& stream);
  /// With nothing but a bias and what the sums start from.
  void run_linear(const MatmulArgs& args, CudaStream& stream);

  CublasLt& cublas_;
  FastPathTable& paths_;
};

}  // namespace lockstep::cuda
