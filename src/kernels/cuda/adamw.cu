// The step. A block of threads takes one block of the layout. Both passes are bound by memory.

#include <algorithm>
#include <type_traits>

#include "kernels/adamw_coefficients.hpp"
#include "kernels/cuda/kernels.hpp"
#include "kernels/cuda/pack.cuh"
#include "kernels/cuda/reduce.cuh"
#include "kernels/step_decision.hpp"
#include "kernels/stochastic_rounding.hpp"

namespace lockstep::cuda {
namespace {

constexpr int kAnalyseThreads = 128;
constexpr int kDecideThreads = 512;

/// An address that was read from a table could be in any space, for all that the compiler knows.
template <class T>
__device__ T* in_global_memory(T* data) {
#ifdef __CUDA_ARCH__
  __builtin_assume(__isGlobal(data));
#endif
  return data;
}

template <class Gradient>
__global__ void __launch_bounds__(kAnalyseThreads) analyse_kernel(AnalyseArgs args) {
  constexpr int kPack = kPackOf<Gradient>;
  const Block block = args.blocks[blockIdx.x];
  const Gradient* gradients = args.gradients.find<Gradient>(block);
  double sum_squares = 0;
  float largest = 0;
  const auto measure = [&](Index first, auto lanes) {
    const Pack<kPack> pack = lanes.get(in_global_memory(gradients) + first);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      sum_squares = fma(double{pack[i]}, double{pack[i]}, sum_squares);
      largest = fmaxf(largest, fabsf(pack[i]));
    }
  };

  const Index length = gradients != nullptr ? block.length : 0;
  if (length == kBlockSize && is_aligned(gradients)) {
    // The same order, with a count known here: all of a thread's loads can be in flight at once.
#pragma unroll
    for (Index first = 0; first < kBlockSize; first += Index{kAnalyseThreads} * kPack) {
      measure(first + Index{threadIdx.x} * kPack, Lanes<kPack, true>{});
    }
  } else {
    for_each_pack<kPack>(threadIdx.x, kAnalyseThreads, length, is_aligned(gradients), measure);
  }
  const BlockStats stats{across_block<Sum>(sum_squares), across_block<Greatest>(largest),
                         static_cast<double>(block.tensor)};
  if (threadIdx.x == 0) args.stats[blockIdx.x] = stats;
}

struct ThreadBlock {
  __device__ static Index member() { return threadIdx.x; }
  __device__ static Index size() { return kDecideThreads; }
  __device__ static double sum(double value) { return across_block<Sum>(value); }
  __device__ static Index least(Index value) { return across_block<Least>(value); }
};

__global__ void __launch_bounds__(kDecideThreads, 1) fold_stats_kernel(FoldArgs args) {
  fold_stats<ThreadBlock>(args, blockIdx.x);
}

struct Warp {
  __device__ static Index member() { return lane(); }
  __device__ static Index size() { return kWarpSize; }
  __device__ static double sum(double value) { return across_warp<Sum>(value); }
};

__global__ void tensor_squares_kernel(TensorSquaresArgs args) {
  if (warp_in_grid() < args.tensor_count) sum_tensor_squares<Warp>(args, warp_in_grid());
}

__global__ void __launch_bounds__(kDecideThreads, 1) small_batch_kernel(SmallBatchArgs args) {
  lockstep::add_small_batch<ThreadBlock>(args);
}

__global__ void __launch_bounds__(kDecideThreads, 1) decide_kernel(DecideArgs args) {
  decide_step<ThreadBlock>(args);
}

__global__ void __launch_bounds__(kDecideThreads, 1)
    coefficients_kernel(UpdatePlan plan, UpdateCoefficients* coefficients) {
  lockstep::prepare_adamw<ThreadBlock>(plan, coefficients);
}

template <class Gradient, class Weight, class Moment>
__global__ void __launch_bounds__(kThreads, 3) adamw_kernel(AdamWArgs args) {
  constexpr int kPack = std::max({kPackOf<Gradient>, kPackOf<Weight>, kPackOf<Moment>});
  constexpr bool kRounds = std::is_same_v<Moment, BFloat16>;
  const Block block = args.blocks[blockIdx.x];
  const UpdateCoefficients c = args.coefficients[block.tensor];
  if (!c.active) return;

  const auto* gradients = in_global_memory(args.gradients.find<Gradient>(block));
  auto* weights = in_global_memory(args.weights.find<Weight>(block));
  auto* ms = in_global_memory(args.m.find<Moment>(block));
  auto* vs = in_global_memory(args.v.find<Moment>(block));
  auto* maxima = args.v_max.find<Moment>(block);
  auto* masters = args.master.find<float>(block);
  [[maybe_unused]] const std::uint32_t key =
      kRounds ? rounding_key(args.seed, args.update_numbers[block.tensor], block.tensor) : 0;
  const bool aligned = are_aligned(gradients, weights, ms, vs, maxima, masters);
  for_each_pack<kPack>(threadIdx.x, kThreads, block.length, aligned, [&](Index at, auto lanes) {
    const Pack<kPack> gradient = lanes.get(gradients + at);
    Pack<kPack> m = lanes.get(ms + at);
    Pack<kPack> v = lanes.get(vs + at);
    Pack<kPack> weight =
        masters != nullptr ? lanes.get(in_global_memory(masters) + at) : lanes.get(weights + at);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      // Two multiplications, since the product of the two factors can underflow.
      const float g = gradient[i] * c.unscale * c.clip;
      m[i] = fmaf(c.beta1, m[i], c.rest1 * g);
      v[i] = fmaf(c.beta2, v[i], c.rest2 * g * g);
      if constexpr (kRounds) {
        const std::uint32_t noise = rounding_noise(key, block.offset + at + i);
        m[i] = round_stochastically(m[i], noise);
        v[i] = round_stochastically(v[i], noise >> 16);
      }
    }
    lanes.put(m, ms + at);
    lanes.put(v, vs + at);
    if (maxima != nullptr) {
      const Pack<kPack> highest = lanes.get(in_global_memory(maxima) + at);
#pragma unroll
      for (int i = 0; i < kPack; ++i) v[i] = highest[i] > v[i] ? highest[i] : v[i];
      lanes.put(v, in_global_memory(maxima) + at);
    }
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      // The rate comes before the division, which a tiny eps could otherwise overflow.
      const float move = c.step_size * m[i] / fmaf(sqrtf(v[i]), c.v_correction, c.eps);
      weight[i] = fmaf(weight[i], c.decay, -move);
    }
    if (masters != nullptr) lanes.put(weight, in_global_memory(masters) + at);
    lanes.put(weight, weights + at);
  });
}

__global__ void copy_blocks_kernel(CopyBlocksArgs args) {
  const Block block = args.blocks[blockIdx.x];
  const TensorView from = args.from.view(block);
  const TensorView to = args.to.view(block);
  for_each_pack<kWidePack>(threadIdx.x, kThreads, block.length, are_aligned(from.data, to.data),
                           [&](Index at, auto lanes) {
                             lanes.put(from.is_given() ? lanes.get(from, at) : Pack<kWidePack>{},
                                       to, at);
                           });
}

__global__ void __launch_bounds__(kThreads) checksum_kernel(ChecksumArgs args) {
  const Range run = args.run(blockIdx.x);
  std::uint64_t sum = 0;
  for_each_pack<kWidePack>(
      threadIdx.x, kThreads, run.size(), is_aligned(args.values.data), [&](Index at, auto lanes) {
        const Pack<kWidePack> pack = lanes.get(args.values, run.begin + at);
#pragma unroll
        for (int i = 0; i < kWidePack; ++i)
          sum += lanes.has(i) ? ChecksumArgs::term(pack[i], run.begin + at + i) : 0;
      });
  sum = across_block<Sum>(sum);
  if (threadIdx.x == 0) args.absorb(blockIdx.x, sum);
}

}  // namespace

cudaError_t probe_kernels() {
  cudaFuncAttributes attributes{};
  return cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(decide_kernel));
}

void analyse(const AnalyseArgs& args, CudaStream& stream) {
  with_type(args.gradients.dtype, [&]<class Gradient>(Gradient) {
    launch<analyse_kernel<Gradient>>(stream, args.blocks.count, kAnalyseThreads, args);
  });
}

void copy_blocks(const CopyBlocksArgs& args, CudaStream& stream) {
  launch<copy_blocks_kernel>(stream, args.blocks.count, kThreads, args);
}

void fold(const FoldArgs& args, CudaStream& stream) {
  launch<fold_stats_kernel>(stream, ceil_div(args.count, kFoldWidth), kDecideThreads, args);
}

void sum_by_tensor(const TensorSquaresArgs& args, CudaStream& stream) {
  launch_warps<tensor_squares_kernel>(stream, args.tensor_count, args);
}

void checksum(const ChecksumArgs& args, CudaStream& stream) {
  launch<checksum_kernel>(stream, args.runs(), kThreads, args);
}

void add_small_batch(const SmallBatchArgs& args, CudaStream& stream) {
  launch<small_batch_kernel>(stream, 1, kDecideThreads, args);
}

void decide(const DecideArgs& args, CudaStream& stream) {
  launch<decide_kernel>(stream, 1, kDecideThreads, args);
}

void prepare_adamw(const UpdatePlan& plan, UpdateCoefficients* coefficients, CudaStream& stream) {
  launch<coefficients_kernel>(stream, 1, kDecideThreads, plan, coefficients);
}

void adamw(const AdamWArgs& args, CudaStream& stream) {
  with_type(args.gradients.dtype, [&]<class Gradient>(Gradient) {
    with_type(args.weights.dtype, [&]<class Weight>(Weight) {
      with_moment_type(args.m.dtype, [&]<class Moment>(Moment) {
        launch<adamw_kernel<Gradient, Weight, Moment>>(stream, args.blocks.count, kThreads, args);
      });
    });
  });
}

}  // namespace lockstep::cuda
