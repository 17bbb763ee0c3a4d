// The product's kernels, unchanged, for the host's compiler.

#include "cuda_on_host/device_language.hpp"

#include "kernels/cuda/all.cu"  // NOLINT(bugprone-suspicious-include)
