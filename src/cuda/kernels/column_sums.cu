#include "cuda/kernels/column_sums.cuh"
#include "cuda/kernels/kernels.hpp"

namespace lockstep::cuda {
namespace {

constexpr int kFoldWarps = kThreads / kWarpSize;

/// A block takes a warp's width of columns, and deals their rows out to its warps.
__global__ void __launch_bounds__(kThreads) fold_kernel(TensorView bands, GradientSlot result) {
  __shared__ std::array<std::array<float, kWarpSize>, kFoldWarps> by_warp;
  const unsigned warp = threadIdx.x / kWarpSize;
  const Index col = Index{blockIdx.x} * kWarpSize + lane();
  Pack<1> sum{};
  if (col < bands.cols) {
#pragma unroll 8
    for (Index band = warp; band < bands.rows; band += kFoldWarps) {
      sum[0] += bands.as<float>()[band * bands.stride() + col];
    }
  }
  by_warp[warp][lane()] = sum[0];
  __syncthreads();
  if (warp != 0 || col >= bands.cols) return;
  for (int other = 1; other < kFoldWarps; ++other) sum[0] += by_warp[other][lane()];
  Lanes<1, false>().deposit(sum, result, col);
}

template <class T>
__global__ void sum_bands_kernel(TensorView input, GradientSlot bands) {
  const PackInGrid pack(thread_in_grid(), input.cols);
  const Range rows = ColumnSums::rows_of(input, pack.row);
  if (rows.empty()) return;
  on_pack<kWidePack>(pack.col, input.cols, are_aligned(input, bands.view), [&](auto lanes) {
    Pack<kWidePack> sum{};
#pragma unroll 4
    for (Index row = rows.begin; row < rows.end; ++row) {
      lanes.add_to(sum, lanes.get(input.as<T>() + row * input.stride() + pack.col));
    }
    lanes.deposit(sum, bands, pack.row * bands.view.stride() + pack.col);
  });
}

}  // namespace

ColumnSums::ColumnSums(TensorView matrix, GradientSlot result, float* scratch)
    : bands_{flat_view(result.view.data, result.view.dtype, matrix.cols), result.accumulate},
      result_(result) {
  if (bands_of(matrix) <= 1) return;
  const Index padding = round_up(matrix.cols, kWidePack) - matrix.cols;
  bands_ = {{scratch, DType::fp32, bands_of(matrix), matrix.cols, padding}, false};
}

void ColumnSums::fold(CudaStream& stream) const {
  if (bands_.view.rows == 1) return;
  launch<fold_kernel>(stream, ceil_div(bands_.view.cols, kWarpSize), kThreads, bands_.view,
                      result_);
}

void sum_rows(TensorView input, GradientSlot sum, CudaStream& stream) {
  const ColumnSums sums(input, sum, stream.scratch<float>(ColumnSums::scratch_size(input)));
  with_type(input.dtype, [&]<class T>(T) {
    launch_threads<sum_bands_kernel<T>>(stream, ColumnSums::thread_count(input), input,
                                        sums.bands());
  });
  sums.fold(stream);
}

}  // namespace lockstep::cuda
