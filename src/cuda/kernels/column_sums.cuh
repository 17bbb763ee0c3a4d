#pragma once

#include "cuda/kernels/launch.cuh"
#include "cuda/kernels/pack.cuh"

namespace lockstep::cuda {

/// Sums down the columns of a matrix, in two stages and without atomics. In the first, which is the
/// caller's kernel, a thread sums one wide pack over one band of rows. fold() then adds the bands.
class ColumnSums {
 public:
  static constexpr Index kBandRows = 32;

  /// How many floats of scratch it needs.
  static Index scratch_size(TensorView matrix) {
    return bands_of(matrix) > 1 ? bands_of(matrix) * round_up(matrix.cols, kWidePack) : 0;
  }
  static Index thread_count(TensorView matrix) {
    return PackInGrid::count(bands_of(matrix), matrix.cols);
  }

  ColumnSums(TensorView matrix, GradientSlot result, float* scratch);

  /// Where the first stage deposits, a row for each band. A single band goes straight to the
  /// result.
  GradientSlot bands() const { return bands_; }
  void fold(CudaStream& stream) const;

  __device__ static Range rows_of(TensorView matrix, Index band) {
    return piece_of({0, matrix.rows}, kBandRows, band);
  }

 private:
  static Index bands_of(TensorView matrix) { return ceil_div(matrix.rows, kBandRows); }

  GradientSlot bands_;
  GradientSlot result_;
};

}  // namespace lockstep::cuda
