// One translation unit, since nvcc spends most of its time on headers, once for each architecture.

// NOLINTBEGIN(bugprone-suspicious-include)
#include "cuda/kernels/adamw.cu"
#include "cuda/kernels/attention.cu"
#include "cuda/kernels/column_sums.cu"
#include "cuda/kernels/elementwise.cu"
#include "cuda/kernels/embedding.cu"
#include "cuda/kernels/layer_norm.cu"
#include "cuda/kernels/losses.cu"
#include "cuda/kernels/nonlinearity.cu"
// NOLINTEND(bugprone-suspicious-include)
