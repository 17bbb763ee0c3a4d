#pragma once

#include "cuda/cublas_lt.hpp"

namespace lockstep::cuda {

/// ModelOps::matmul. A bias or a GELU rides on cuBLASLt's kernel if `may_fuse` and there is one.
/// The plain path takes the bare product in fp32, and finishes it in a kernel of its own.
/// Returns whether cuBLASLt did it all.
bool matmul(const MatmulArgs& args, bool may_fuse, CublasLt& cublas, CudaStream& stream);

}  // namespace lockstep::cuda
