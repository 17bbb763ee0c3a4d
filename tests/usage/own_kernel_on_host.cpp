// The example, unchanged, for the host's compiler.

#include "cuda_on_host/device_language.hpp"

#include "own_kernel/main.cu"  // NOLINT(bugprone-suspicious-include)
