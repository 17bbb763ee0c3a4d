#include <algorithm>
#include <cfloat>

#include "cuda/kernels/kernels.hpp"
#include "cuda/kernels/pack.cuh"
#include "cuda/kernels/reduce.cuh"

namespace lockstep::cuda {
namespace {

/// Large blocks mean few rows in flight, and those are still in the cache for the second pass.
constexpr int kMostRowThreads = 1024;

/// A sum of exponentials, as sum * exp(peak). It takes one pass, without knowing the peak before.
struct ExpSum {
  float peak = -FLT_MAX;
  float sum = 0;

  __device__ void raise_peak(float to) {
    sum *= expf(peak - to);
    peak = to;
  }

  template <class Lanes>
  __device__ void add(const Pack<Lanes::kSize>& logits, Lanes lanes) {
    float highest = peak;
#pragma unroll
    for (int i = 0; i < Lanes::kSize; ++i) {
      if (lanes.has(i)) highest = fmaxf(highest, logits[i]);
    }
    raise_peak(highest);
#pragma unroll
    for (int i = 0; i < Lanes::kSize; ++i) {
      if (lanes.has(i)) sum += expf(logits[i] - peak);
    }
  }
};

/// A block takes a row.
template <class T>
__global__ void __launch_bounds__(kMostRowThreads, 1)
    cross_entropy_kernel(CrossEntropyArgs args, float* losses) {
  constexpr int kPack = kPackOf<T>;
  T* logits = args.logits.as<T>() + blockIdx.x * args.logits.stride();
  const auto over_row = [&](const auto& body) {
    for_each_pack<kPack>(threadIdx.x, blockDim.x, args.logits.cols, is_aligned(logits), body);
  };
  const Token target = args.targets[blockIdx.x];
  if (target < 0) {
    if (args.loss_scale != nullptr)
      over_row([&](Index at, auto lanes) { lanes.put({}, logits + at); });
    return;
  }

  const float target_logit = widen(logits[target]);  // Before any thread can have replaced it.
  ExpSum own;
  over_row([&](Index at, auto lanes) { own.add(lanes.get(logits + at), lanes); });
  const float peak = across_block<Greatest>(own.peak);
  own.raise_peak(peak);
  const float total = across_block<Sum>(own.sum);
  if (threadIdx.x == 0) losses[blockIdx.x] = logf(total) + (peak - target_logit);
  if (args.loss_scale == nullptr) return;

  const float factor = *args.loss_scale * (args.token_weight / total);
  over_row([&](Index at, auto lanes) {
    Pack<kPack> pack = lanes.get(logits + at);
#pragma unroll
    for (int i = 0; i < kPack; ++i)
      pack[i] = (expf(pack[i] - peak) - (at + i == target ? total : 0)) * factor;
    lanes.put(pack, logits + at);
  });
}

__global__ void tally_kernel(CrossEntropyArgs args, const float* losses) {
  LossTally own;
  for (Index row = threadIdx.x; row < args.logits.rows; row += blockDim.x) {
    if (args.targets[row] >= 0) own = {own.loss + losses[row], own.tokens + 1};
  }
  const LossTally all{across_block<Sum>(own.loss), across_block<Sum>(own.tokens)};
  if (threadIdx.x == 0)
    *args.tally = {args.tally->loss + all.loss, args.tally->tokens + all.tokens};
}

}  // namespace

void cross_entropy(const CrossEntropyArgs& args, CudaStream& stream) {
  const Index packs = ceil_div(args.logits.cols, kWidePack);
  const auto threads =
      static_cast<int>(std::min<Index>(round_up(packs, kWarpSize), kMostRowThreads));
  auto* losses = stream.scratch<float>(args.logits.rows);
  with_type(args.logits.dtype, [&]<class T>(T) {
    launch<cross_entropy_kernel<T>>(stream, args.logits.rows, threads, args, losses);
  });
  launch<tally_kernel>(stream, 1, kThreads, args, losses);
}

}  // namespace lockstep::cuda
