#pragma once

#include "kernels/cuda/cublas_lt.hpp"
#include "kernels/optimizer_ops.hpp"

namespace lockstep::cuda {

/// OptimizerOps::newton_schulz, in batched matmuls.
void newton_schulz(const NewtonSchulzArgs& args, CublasLt& cublas, CudaStream& stream);

}  // namespace lockstep::cuda
