#include <algorithm>

#include "kernels/cuda/column_sums.cuh"
#include "kernels/cuda/kernels.hpp"

namespace lockstep::cuda {
namespace {

constexpr int kMostFoldWarps = 32;
constexpr Index kBandRows = 64;

/// A block takes a warp's width of columns, and deals their rows out to its warps.
__global__ void __launch_bounds__(kMostFoldWarps* kWarpSize)
    fold_kernel(BandSums first, BandSums second) {
  __shared__ std::array<std::array<float, kWarpSize>, kMostFoldWarps> by_warp;
  const Index blocks_each = ceil_div(first.bands.cols, kWarpSize);
  const auto [bands, total] = blockIdx.x < blocks_each ? first : second;
  const unsigned warps = blockDim.x / kWarpSize;
  const unsigned warp = threadIdx.x / kWarpSize;
  const Index col = blockIdx.x % blocks_each * kWarpSize + lane();
  Pack<1> sum{};
  if (col < bands.cols) {
#pragma unroll 8
    for (unsigned band = warp; band < static_cast<unsigned>(bands.rows); band += warps) {
      sum[0] += bands.as<float>()[band * bands.stride() + col];
    }
  }
  by_warp[warp][lane()] = sum[0];
  __syncthreads();
  if (warp != 0 || col >= bands.cols) return;
  for (unsigned other = 1; other < warps; ++other) sum[0] += by_warp[other][lane()];
  Lanes<1, false>().deposit(sum, total, col);
}

/// A thread sums one wide pack over one band.
template <class T>
__global__ void sum_bands_kernel(TensorView input, GradientSlot bands) {
  const PackInGrid pack(thread_in_grid(), input.cols);
  const Range rows = piece_of({0, input.rows}, kBandRows, pack.row);
  if (rows.empty()) return;
  on_pack<kWidePack>(pack.col, input.cols, are_aligned(input, bands.view), [&](auto lanes) {
    Pack<kWidePack> sum{};
#pragma unroll 8
    for (Index row = rows.begin; row < rows.end; ++row) {
      lanes.add_to(sum, lanes.get(input.as<T>() + row * input.stride() + pack.col));
    }
    lanes.deposit(sum, bands, pack.row * bands.view.stride() + pack.col);
  });
}

}  // namespace

void fold_bands(const BandSums& first, const BandSums& second, CudaStream& stream) {
  const Index sums = second.total.view.is_given() ? 2 : 1;
  const auto warps =
      static_cast<int>(std::min<Index>(ceil_div(first.bands.rows, 8), kMostFoldWarps));
  launch<fold_kernel>(stream, sums * ceil_div(first.bands.cols, kWarpSize), warps * kWarpSize,
                      first, second);
}

void sum_rows(TensorView input, GradientSlot sum, CudaStream& stream) {
  TensorView bands = BandSums::shape(ceil_div(input.rows, kBandRows), input.cols);
  // A single band goes straight to the result.
  GradientSlot first_stage{flat_view(sum.view.data, sum.view.dtype, input.cols), sum.accumulate};
  if (bands.rows > 1) {
    bands.data = stream.scratch<float>(bands.rows * bands.stride());
    first_stage = {bands, false};
  }
  with_type(input.dtype, [&]<class T>(T) {
    launch_threads<sum_bands_kernel<T>>(stream, PackInGrid::count(bands.rows, input.cols), input,
                                        first_stage);
  });
  if (bands.rows > 1) fold_bands({bands, sum}, {}, stream);
}

}  // namespace lockstep::cuda
