#pragma once

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/pack.cuh"

// Sums down the columns of a matrix take two stages, and no atomics. In the first, each band of
// rows is summed into one row of fp32. The second adds those.

namespace lockstep::cuda {

/// The rows of one sum's bands, and where their total goes.
struct BandSums {
  TensorView bands;
  GradientSlot total;

  /// With aligned rows.
  static TensorView shape(Index bands, Index cols) {
    return {nullptr, DType::fp32, bands, cols, round_up(cols, kWidePack) - cols};
  }
};

/// The second stage, of one sum or of two of the same shape.
void fold_bands(const BandSums& first, const BandSums& second, CudaStream& stream);

}  // namespace lockstep::cuda
