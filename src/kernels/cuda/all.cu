// One translation unit, since nvcc spends most of its time on headers, once for each architecture.

// NOLINTBEGIN(bugprone-suspicious-include)
#include "kernels/cuda/adamw.cu"
#include "kernels/cuda/attention.cu"
#include "kernels/cuda/column_sums.cu"
#include "kernels/cuda/elementwise.cu"
#include "kernels/cuda/embedding.cu"
#include "kernels/cuda/layer_norm.cu"
#include "kernels/cuda/losses.cu"
#include "kernels/cuda/muon.cu"
#include "kernels/cuda/nonlinearity.cu"
// NOLINTEND(bugprone-suspicious-include)
