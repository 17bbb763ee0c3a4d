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

__device__ void add_across_block(LossTally own, LossTally* tally) {
  const LossTally all{across_block<Sum>(own.loss), across_block<Sum>(own.count)};
  if (threadIdx.x == 0) *tally = {tally->loss + all.loss, tally->count + all.count};
}

__global__ void tally_kernel(CrossEntropyArgs args, const float* losses) {
  LossTally own;
  for (Index row = threadIdx.x; row < args.logits.rows; row += blockDim.x) {
    if (args.targets[row] >= 0) own = {own.loss + losses[row], own.count + 1};
  }
  add_across_block(own, args.tally);
}

/// A block takes kThreads packs.
__global__ void squared_error_kernel(SquaredErrorArgs args, double* sums) {
  const Index at = thread_in_grid() * kWidePack;
  const bool aligned = are_aligned(args.prediction.data, args.target.data, args.grad.data);
  const float factor = args.loss_scale != nullptr ? 2 * *args.loss_scale : 0;
  double sum = 0;
  on_pack<kWidePack>(at, args.prediction.size(), aligned, [&](auto lanes) {
    Pack<kWidePack> pack = lanes.get(args.prediction, at);
    const Pack<kWidePack> target = lanes.get(args.target, at);
#pragma unroll
    for (int i = 0; i < kWidePack; ++i) {
      const float error = pack[i] - target[i];
      sum += double{error} * error;
      pack[i] = factor * error;
    }
    if (args.loss_scale != nullptr) lanes.put(pack, args.grad, at);
  });
  sum = across_block<Sum>(sum);
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

__global__ void tally_squares_kernel(SquaredErrorArgs args, const double* sums, Index count) {
  LossTally own{0, threadIdx.x == 0 ? static_cast<double>(args.prediction.size()) : 0};
  for (Index i = threadIdx.x; i < count; i += blockDim.x) own.loss += sums[i];
  add_across_block(own, args.tally);
}

__global__ void tally_share_kernel(TallyShareArgs args) { args.compute(); }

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

void squared_error(const SquaredErrorArgs& args, CudaStream& stream) {
  const Index blocks = ceil_div(PackInGrid::count(1, args.prediction.size()), kThreads);
  auto* sums = stream.scratch<double>(blocks);
  launch<squared_error_kernel>(stream, blocks, kThreads, args, sums);
  launch<tally_squares_kernel>(stream, 1, kThreads, args, sums, blocks);
}

void tally_share(const TallyShareArgs& args, CudaStream& stream) {
  launch<tally_share_kernel>(stream, 1, 1, args);
}

}  // namespace lockstep::cuda
