// The product's kernels, unchanged, for the host's compiler.

#include "cuda_on_host/device_language.hpp"

#include "cuda/kernels/all.cu"  // NOLINT(bugprone-suspicious-include)
