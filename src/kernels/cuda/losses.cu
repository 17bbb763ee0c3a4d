#include <algorithm>
#include <cfloat>

#include "kernels/cuda/approximate.cuh"
#include "kernels/cuda/kernels.hpp"
#include "kernels/cuda/pack.cuh"
#include "kernels/cuda/reduce.cuh"

namespace lockstep::cuda {
namespace {

/// Two such blocks fit a multiprocessor, so that one reads its row while the other writes.
constexpr int kMostRowThreads = 512;
constexpr int kLoadsInFlight = 4;
constexpr int kTallyThreads = 1024;

/// A sum of exponentials, as sum * exp(peak). It takes one pass, without knowing the peak before.
struct ExpSum {
  float peak = -FLT_MAX;
  float sum = 0;

  __device__ void raise_peak(float to) {
    sum *= approximate_exp(peak - to);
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
      if (lanes.has(i)) sum += approximate_exp(logits[i] - peak);
    }
  }
};

/// A block takes a row, and keeps its first `kept` logits in shared memory for the second pass.
/// GPT-2's whole row fits in 16 bits. The rest of a longer one was read last, and is the likeliest
/// to be in the second-level cache.
template <class T>
__global__ void __launch_bounds__(kMostRowThreads, 2)
    cross_entropy_kernel(CrossEntropyArgs args, int kept, float* losses) {
  constexpr int kPack = kPackOf<T>;
  T* logits = args.logits.as<T>() + blockIdx.x * args.logits.stride();
  T* cache = reinterpret_cast<T*>(dynamic_shared_memory);
  const bool aligned = is_aligned(logits);
  const Token target = args.targets[blockIdx.x];
  if (target < 0) {
    if (args.loss_scale == nullptr) return;
    return for_each_pack<kPack>(threadIdx.x, blockDim.x, args.logits.cols, aligned,
                                [&](Index at, auto lanes) { lanes.put({}, logits + at); });
  }
  const auto over_row = [&](const auto& load, const auto& use) {
    stream_packs<kPack, kLoadsInFlight>(threadIdx.x, blockDim.x, static_cast<int>(args.logits.cols),
                                        aligned, load, use);
  };

  const float target_logit = widen(logits[target]);  // Before any thread can have replaced it.
  ExpSum own;
  over_row([&](int at, auto lanes) { return lanes.get(logits + at); },
           [&](int at, auto lanes, const Pack<kPack>& pack) {
             if (at < kept) lanes.put(pack, cache + at);
             own.add(pack, lanes);
           });
  const float peak = across_block<Greatest>(own.peak);
  own.raise_peak(peak);
  const float total = across_block<Sum>(own.sum);
  if (threadIdx.x == 0) losses[blockIdx.x] = logf(total) + (peak - target_logit);
  if (args.loss_scale == nullptr) return;

  const float factor = *args.loss_scale * (args.token_weight / total);
  over_row([&](int at, auto lanes) { return lanes.get(at < kept ? cache + at : logits + at); },
           [&](int at, auto lanes, Pack<kPack> pack) {
#pragma unroll
             for (float& logit : pack) logit = approximate_exp(logit - peak) * factor;
             lanes.put(pack, logits + at);
           });
  // By the thread that has just written it, which spares all others a test for each logit.
  if (target / kPack % blockDim.x == threadIdx.x)
    narrow((approximate_exp(target_logit - peak) - total) * factor, logits[target]);
}

__device__ void add_across_block(LossTally own, LossTally* tally) {
  const LossTally all{across_block<Sum>(own.loss), across_block<Sum>(own.count)};
  if (threadIdx.x == 0) *tally = {tally->loss + all.loss, tally->count + all.count};
}

__global__ void __launch_bounds__(kTallyThreads)
    tally_kernel(CrossEntropyArgs args, const float* losses) {
  LossTally own;
#pragma unroll 4
  for (Index row = threadIdx.x; row < args.logits.rows; row += kTallyThreads) {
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
    const Index room = args.loss_scale != nullptr ? kMostSharedBytes : 0;
    const Index bytes = std::min(round_up(bytes_of<T>(args.logits.cols), kAccessBytes), room);
    launch_with_shared<cross_entropy_kernel<T>>(stream, args.logits.rows, threads, bytes, args,
                                                static_cast<int>(bytes / sizeof(T)), losses);
  });
  launch<tally_kernel>(stream, 1, kTallyThreads, args, losses);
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
