// The step. A block of threads takes one block of the layout. Both passes are bound by memory.

#include <type_traits>

#include "cuda/kernels/kernels.hpp"
#include "cuda/kernels/pack.cuh"
#include "cuda/kernels/reduce.cuh"
#include "kernels/step_decision.hpp"

namespace lockstep::cuda {
namespace {

constexpr int kAnalyseThreads = 128;
constexpr int kDecideThreads = 512;

template <class Gradient>
__global__ void __launch_bounds__(kAnalyseThreads) analyse_kernel(AnalyseArgs args) {
  constexpr int kPack = kPackOf<Gradient>;
  const Gradient* gradients = args.gradients.as<Gradient>() + blockIdx.x * kBlockSize;
  double sum_squares = 0;
  float largest = 0;
  const auto measure = [&](Index first, auto lanes) {
    const Pack<kPack> pack = lanes.get(gradients + first);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      sum_squares = fma(double{pack[i]}, double{pack[i]}, sum_squares);
      largest = fmaxf(largest, fabsf(pack[i]));
    }
  };

  const Index length = args.blocks[blockIdx.x].length;
  if (length == kBlockSize && is_aligned(gradients)) {
    // The same order, with a count known here: all of a thread's loads can be in flight at once.
#pragma unroll
    for (Index first = 0; first < kBlockSize; first += Index{kAnalyseThreads} * kPack) {
      measure(first + Index{threadIdx.x} * kPack, Lanes<kPack, true>{});
    }
  } else {
    for_each_pack<kPack>(threadIdx.x, kAnalyseThreads, length, false, measure);
  }
  const BlockStats stats{across_block<Sum>(sum_squares), across_block<Greatest>(largest)};
  if (threadIdx.x == 0) args.stats[blockIdx.x] = stats;
}

struct ThreadBlock {
  __device__ static Index member() { return threadIdx.x; }
  __device__ static Index size() { return kDecideThreads; }
  __device__ static double sum(double value) { return across_block<Sum>(value); }
  __device__ static Index least(Index value) { return across_block<Least>(value); }
};

__global__ void __launch_bounds__(kDecideThreads, 1) decide_kernel(DecideArgs args) {
  decide_step<ThreadBlock>(args);
}

template <class Gradient, class Weight>
__global__ void __launch_bounds__(kThreads, 3) update_kernel(UpdateArgs args) {
  constexpr int kPack = kPackOf<Gradient> > kPackOf<Weight> ? kPackOf<Gradient> : kPackOf<Weight>;
  const Block block = args.blocks[blockIdx.x];
  if (block.length == 0) return;
  const UpdateCoefficients c = args.coefficients[block.tensor];
  if (!c.active) return;

  const bool aligned =
      are_aligned(args.gradients.data, args.m, args.v, args.master, args.weights.data);
  for_each_pack<kPack>(threadIdx.x, kThreads, block.length, aligned, [&](Index first, auto lanes) {
    const Index at = blockIdx.x * kBlockSize + first;
    const Pack<kPack> gradient = lanes.get(args.gradients.as<Gradient>() + at);
    Pack<kPack> m = lanes.get(args.m + at);
    Pack<kPack> v = lanes.get(args.v + at);
    Pack<kPack> master = lanes.get(args.master + at);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      // Two multiplications, since the product of the two factors can underflow.
      const float g = gradient[i] * c.unscale * c.clip;
      m[i] = fmaf(c.beta1, m[i], c.rest1 * g);
      v[i] = fmaf(c.beta2, v[i], c.rest2 * g * g);
      // The rate comes before the division, which a tiny eps could otherwise overflow.
      const float move = c.step_size * m[i] / fmaf(sqrtf(v[i]), c.v_correction, c.eps);
      master[i] = fmaf(master[i], c.decay, -move);
    }
    lanes.put(m, args.m + at);
    lanes.put(v, args.v + at);
    lanes.put(master, args.master + at);
    if constexpr (!std::is_same_v<Weight, float>) lanes.put(master, args.weights.as<Weight>() + at);
  });
}

}  // namespace

cudaError_t probe_kernels() {
  cudaFuncAttributes attributes{};
  return cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(decide_kernel));
}

void analyse(const AnalyseArgs& args, CudaStream& stream) {
  with_type(args.gradients.dtype, [&]<class Gradient>(Gradient) {
    launch<analyse_kernel<Gradient>>(stream, args.block_count, kAnalyseThreads, args);
  });
}

void decide(const DecideArgs& args, CudaStream& stream) {
  launch<decide_kernel>(stream, 1, kDecideThreads, args);
}

void update(const UpdateArgs& args, CudaStream& stream) {
  with_type(args.gradients.dtype, [&]<class Gradient>(Gradient) {
    with_type(args.weights.dtype, [&]<class Weight>(Weight) {
      launch<update_kernel<Gradient, Weight>>(stream, args.block_count, kThreads, args);
    });
  });
}

}  // namespace lockstep::cuda
