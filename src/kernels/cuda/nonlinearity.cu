#include "kernels/cuda/approximate.cuh"
#include "kernels/cuda/kernels.hpp"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/pack.cuh"
#include "kernels/gelu_constants.hpp"

namespace lockstep::cuda {
namespace {

__device__ float gelu_gate(float x) {
  return approximate_sigmoid(x * fmaf(x * x, kGeluCubic, kGeluLinear));
}

__device__ float gelu_slope(float x) {
  const float gate = gelu_gate(x);
  return fmaf(gate * (1 - gate) * x, fmaf(x * x, 3 * kGeluCubic, kGeluLinear), gate);
}

/// `output` may be `output_grad`.
template <class T>
__global__ void __launch_bounds__(kThreads) nonlinearity_kernel(NonlinearityArgs args) {
  const Index at = thread_in_grid() * kWidePack;
  const bool backward = args.output_grad.is_given();
  const bool aligned = are_aligned(args.input.data, args.output.data, args.output_grad.data);
  on_pack<kWidePack>(at, args.input.size(), aligned, [&](auto lanes) {
    const Pack<kWidePack> x = lanes.get(args.input.as<T>() + at);
    // In every case, the result is some factor times `passed`.
    Pack<kWidePack> passed = backward ? lanes.get(args.output_grad.as<T>() + at) : x;
    if (args.function == Nonlinearity::relu) {
#pragma unroll
      for (int i = 0; i < kWidePack; ++i) passed[i] = x[i] <= 0 ? 0 : passed[i];
    } else if (backward) {
#pragma unroll
      for (int i = 0; i < kWidePack; ++i) passed[i] *= gelu_slope(x[i]);
    } else {
#pragma unroll
      for (int i = 0; i < kWidePack; ++i) passed[i] *= gelu_gate(x[i]);
    }
    lanes.put(passed, args.output.as<T>() + at);
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads) swiglu_kernel(SwiGluArgs args) {
  const Index width = args.input.cols / 2;
  const PackInGrid pack(thread_in_grid(), width);
  if (pack.row >= args.input.rows) return;
  const Index in_pairs = pack.row * 2 * width + pack.col;
  const Index in_products = pack.row * width + pack.col;
  const bool backward = args.output_grad.is_given();
  const bool aligned = are_aligned(args.input.data, args.output.data, args.output_grad.data) &&
                       width % kWidePack == 0;
  on_pack<kWidePack>(pack.col, width, aligned, [&](auto lanes) {
    Pack<kWidePack> gates = lanes.get(args.input.as<T>() + in_pairs);
    Pack<kWidePack> values = lanes.get(args.input.as<T>() + in_pairs + width);
    const Pack<kWidePack> passed =
        backward ? lanes.get(args.output_grad.as<T>() + in_products) : values;
#pragma unroll
    for (int i = 0; i < kWidePack; ++i) {
      const float sigmoid = approximate_sigmoid(gates[i]);
      const float silu = gates[i] * sigmoid;
      gates[i] = passed[i] * values[i] * fmaf(silu, 1 - sigmoid, sigmoid);
      values[i] = passed[i] * silu;
    }
    if (backward) lanes.put(gates, args.output.as<T>() + in_pairs);
    lanes.put(values, args.output.as<T>() + (backward ? in_pairs + width : in_products));
  });
}

}  // namespace

void nonlinearity(const NonlinearityArgs& args, CudaStream& stream) {
  with_type(args.input.dtype, [&]<class T>(T) {
    launch_threads<nonlinearity_kernel<T>>(stream, PackInGrid::count(1, args.input.size()), args);
  });
}

void swiglu(const SwiGluArgs& args, CudaStream& stream) {
  with_type(args.input.dtype, [&]<class T>(T) {
    launch_threads<swiglu_kernel<T>>(stream,
                                     PackInGrid::count(args.input.rows, args.input.cols / 2), args);
  });
}

}  // namespace lockstep::cuda
