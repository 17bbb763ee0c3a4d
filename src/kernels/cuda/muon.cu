// All of Muon but its matmuls, beside which these passes cost little.

#include <algorithm>

#include "kernels/cuda/kernels.hpp"
#include "kernels/cuda/pack.cuh"
#include "kernels/cuda/reduce.cuh"
#include "kernels/muon_coefficients.hpp"

namespace lockstep::cuda {
namespace {

/// Of the tiles in which a matrix is mirrored.
constexpr int kTileEdge = 32;

/// Calls body(first, lanes) for this thread's packs of an array that has a block of threads for
/// each kBlockSize elements.
template <class Body>
__device__ void for_own_packs(Index size, bool aligned, const Body& body) {
  const Range own = piece_of({0, size}, kBlockSize, blockIdx.x);
  for_each_pack<kWidePack>(threadIdx.x, kThreads, own.size(), aligned,
                           [&](Index at, auto lanes) { body(own.begin + at, lanes); });
}

__global__ void __launch_bounds__(kThreads) muon_momentum_kernel(MuonMomentumArgs args) {
  const Index size = args.direction.size();
  const bool aligned = are_aligned(args.gradient.data, args.momentum.data, args.direction.data);
  if (args.plan.update_numbers[args.tensor] == 0) {
    return for_own_packs(size, aligned, [&](Index at, auto lanes) {
      lanes.put(Pack<kWidePack>{}, args.direction, at);
    });
  }
  const MomentumCoefficients c = momentum_coefficients(args.plan, args.tensor);
  for_own_packs(size, aligned, [&](Index at, auto lanes) {
    Pack<kWidePack> direction = lanes.get(args.gradient, at);
    Pack<kWidePack> momentum = lanes.get(args.momentum, at);
#pragma unroll
    for (int i = 0; i < kWidePack; ++i) {
      const float g = direction[i] * c.factors.unscale * c.factors.clip;
      momentum[i] = fmaf(c.kept, momentum[i], c.added * g);
      if (args.momentum.dtype == DType::bf16)
        momentum[i] =
            round_stochastically(momentum[i], rounding_noise(c.rounding_key, args.offset + at + i));
      direction[i] = fmaf(c.of_momentum, momentum[i], c.of_gradient * g);
    }
    lanes.put(momentum, args.momentum, at);
    lanes.put(direction, args.direction, at);
  });
}

__global__ void __launch_bounds__(kThreads) muon_update_kernel(MuonUpdateArgs args) {
  if (args.plan.update_numbers[args.tensor] == 0) return;
  const MuonCoefficients c = muon_coefficients(args);
  const bool aligned = are_aligned(args.direction.data, args.weights.data, args.master.data);
  for_own_packs(args.direction.size(), aligned, [&](Index at, auto lanes) {
    const Pack<kWidePack> direction = lanes.get(args.direction, at);
    Pack<kWidePack> weight = args.master.is_given() ? lanes.get(args.master.as<float>() + at)
                                                    : lanes.get(args.weights, at);
#pragma unroll
    for (int i = 0; i < kWidePack; ++i)
      weight[i] = fmaf(weight[i], c.decay, -c.step_size * direction[i]);
    if (args.master.is_given()) lanes.put(weight, args.master.as<float>() + at);
    lanes.put(weight, args.weights, at);
  });
}

/// Each matrix has `parts` blocks of threads, and this is one block's share of the batch.
__device__ Range part_of_batch(Index size, Index parts) {
  const Index first = blockIdx.x / parts * size;
  return piece_of({first, first + size}, round_up(ceil_div(size, parts), kWidePack),
                  blockIdx.x % parts);
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    squares_kernel(const T* from, Index size, Index parts, double* sums) {
  const Range own = part_of_batch(size, parts);
  double sum = 0;
  for_each_pack<kWidePack>(threadIdx.x, kThreads, own.size(), is_aligned(from + own.begin),
                           [&](Index at, auto lanes) {
                             for (const float value : lanes.get(from + own.begin + at))
                               sum = fma(double{value}, double{value}, sum);
                           });
  sum = across_block<Sum>(sum);
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    normalize_kernel(const T* from, T* to, Index size, Index parts, const double* sums) {
  const float factor = normalizing_factor(across_block<Sum>(
      threadIdx.x < parts ? sums[blockIdx.x / parts * parts + threadIdx.x] : 0.0));
  const Range own = part_of_batch(size, parts);
  for_each_pack<kWidePack>(threadIdx.x, kThreads, own.size(),
                           are_aligned(from + own.begin, to + own.begin),
                           [&](Index at, auto lanes) {
                             Pack<kWidePack> pack = lanes.get(from + own.begin + at);
                             for (float& value : pack) value *= factor;
                             lanes.put(pack, to + own.begin + at);
                           });
}

/// A block writes one tile. It reads its twin above the diagonal through shared memory, so that
/// both the reads and the writes run along rows.
template <class T>
__global__ void __launch_bounds__(kThreads, 4)
    symmetrize_kernel(const float* sums, const T* gram, T* result, Index size) {
  __shared__ std::array<std::array<float, kTileEdge + 1>, kTileEdge> upper;
  constexpr int kWarps = kThreads / kWarpSize;
  const Index tiles = ceil_div(size, kTileEdge);
  const Index matrix = blockIdx.x / (tiles * tiles) * size * size;
  const Index top = blockIdx.x / tiles % tiles * kTileEdge;
  const Index left = blockIdx.x % tiles * kTileEdge;
  const int warp = static_cast<int>(threadIdx.x) / kWarpSize;
  for (int i = warp; i < kTileEdge; i += kWarps) {
    const Index row = std::min(top, left) + i;
    const Index col = std::max(top, left) + lane();
    if (row <= col && col < size) upper[i][lane()] = sums[matrix + row * size + col];
  }
  __syncthreads();
  for (int i = warp; i < kTileEdge; i += kWarps) {
    const Index row = top + i;
    const Index col = left + lane();
    if (row >= size || col >= size) continue;
    const Index at = matrix + row * size + col;
    float value = row <= col ? upper[i][lane()] : upper[lane()][i];
    if (gram != nullptr)
      value = fmaf(kQuintic, value, fmaf(kCubic, widen(gram[at]), row == col ? kLinear : 0.0F));
    narrow(value, result[at]);
  }
}

}  // namespace

void muon_momentum(const MuonMomentumArgs& args, CudaStream& stream) {
  launch<muon_momentum_kernel>(stream, ceil_div(args.direction.size(), kBlockSize), kThreads, args);
}

void muon_update(const MuonUpdateArgs& args, CudaStream& stream) {
  launch<muon_update_kernel>(stream, ceil_div(args.direction.size(), kBlockSize), kThreads, args);
}

void normalize(const NormalizeArgs& args, CudaStream& stream) {
  const Index size = args.from.first.size();
  const Index parts = std::min<Index>(kThreads, ceil_div(size, kBlockSize));
  const Index blocks = args.from.count * parts;
  auto* sums = stream.scratch<double>(blocks);
  with_moment_type(args.from.first.dtype, [&]<class T>(T) {
    launch<squares_kernel<T>>(stream, blocks, kThreads, args.from.first.as<const T>(), size, parts,
                              sums);
    launch<normalize_kernel<T>>(stream, blocks, kThreads, args.from.first.as<const T>(),
                                args.to.first.as<T>(), size, parts,
                                static_cast<const double*>(sums));
  });
}

void symmetrize(MatrixBatch sums, TensorView gram, MatrixBatch result, CudaStream& stream) {
  const Index size = result.first.rows;
  const Index tiles = ceil_div(size, kTileEdge);
  with_moment_type(result.first.dtype, [&]<class T>(T) {
    launch<symmetrize_kernel<T>>(stream, result.count * tiles * tiles, kThreads,
                                 sums.first.as<const float>(), gram.as<const T>(),
                                 result.first.as<T>(), size);
  });
}

}  // namespace lockstep::cuda
