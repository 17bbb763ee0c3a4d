// A warp takes a row. Its later passes over that row are served by the cache.

#include "cuda/kernels/column_sums.cuh"
#include "cuda/kernels/kernels.hpp"
#include "cuda/kernels/reduce.cuh"

namespace lockstep::cuda {
namespace {

/// One row's mean and reciprocal deviation, as forward saved them.
struct Moments {
  float mean;
  float scale;

  __device__ float normalize(float x) const { return (x - mean) * scale; }
};

template <class T>
__global__ void layer_norm_kernel(LayerNormArgs args) {
  constexpr int kPack = kPackOf<T>;
  const Index row = warp_in_grid();
  if (row >= args.input.rows) return;
  const Index width = args.input.cols;
  const T* xs = args.input.as<T>() + row * width;
  const bool aligned = are_aligned(args.input, args.weight, args.bias, args.output);
  const auto over_row = [&](const auto& body) {
    for_each_pack<kPack>(lane(), kWarpSize, width, aligned, body);
  };

  float mean = 0;
  if (args.bias.is_given()) {
    over_row([&](Index at, auto lanes) {
      const Pack<kPack> x = lanes.get(xs + at);
#pragma unroll
      for (int i = 0; i < kPack; ++i) mean += x[i];
    });
    mean = across_warp<Sum>(mean) / static_cast<float>(width);
  }

  // A second pass, since E[x^2] - mean^2 cancels when the mean is large.
  float squares = 0;
  over_row([&](Index at, auto lanes) {
    const Pack<kPack> x = lanes.get(xs + at);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (lanes.has(i)) squares = fmaf(x[i] - mean, x[i] - mean, squares);
    }
  });
  const float variance = across_warp<Sum>(squares) / static_cast<float>(width);
  const Moments moments{mean, 1 / sqrtf(variance + args.epsilon)};
  if (lane() == 0) args.moments.as<Moments>()[row] = moments;

  over_row([&](Index at, auto lanes) {
    Pack<kPack> x = lanes.get(xs + at);
    const Pack<kPack> weight = lanes.get(args.weight.as<T>() + at);
    const Pack<kPack> bias =
        args.bias.is_given() ? lanes.get(args.bias.as<T>() + at) : Pack<kPack>{};
#pragma unroll
    for (int i = 0; i < kPack; ++i) x[i] = fmaf(moments.normalize(x[i]), weight[i], bias[i]);
    lanes.put(x, args.output.as<T>() + row * width + at);
  });
}

template <class T>
__global__ void layer_norm_input_grad_kernel(LayerNormBackwardArgs args) {
  constexpr int kPack = kPackOf<T>;
  const Index row = warp_in_grid();
  if (row >= args.input.rows) return;
  const Index width = args.input.cols;
  const Moments moments = args.moments.as<Moments>()[row];
  const bool aligned =
      are_aligned(args.input, args.weight, args.output_grad, args.input_grad, args.addend);
  // Gives `body` the normalized input, and its gradient.
  const auto over_row = [&](const auto& body) {
    for_each_pack<kPack>(lane(), kWarpSize, width, aligned, [&](Index col, auto lanes) {
      const Index at = row * width + col;
      Pack<kPack> normal = lanes.get(args.input.as<T>() + at);
      Pack<kPack> grad = lanes.get(args.output_grad.as<T>() + at);
      const Pack<kPack> weight = lanes.get(args.weight.as<T>() + col);
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        normal[i] = moments.normalize(normal[i]);
        grad[i] *= weight[i];
      }
      body(at, lanes, normal, grad);
    });
  };

  // Normalizing ignores a shift and a stretch of the row, so those two parts drop out.
  float shift = 0;
  float stretch = 0;
  over_row([&](Index /*at*/, auto /*lanes*/, const Pack<kPack>& normal, const Pack<kPack>& grad) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      shift += grad[i];
      stretch = fmaf(grad[i], normal[i], stretch);
    }
  });
  shift = args.bias_grad.view.is_given() ? across_warp<Sum>(shift) / static_cast<float>(width) : 0;
  stretch = across_warp<Sum>(stretch) / static_cast<float>(width);

  over_row([&](Index at, auto lanes, const Pack<kPack>& normal, const Pack<kPack>& grad) {
    Pack<kPack> sum = args.addend.is_given() ? lanes.get(args.addend.as<T>() + at) : Pack<kPack>{};
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      sum[i] = fmaf(fmaf(-normal[i], stretch, grad[i] - shift), moments.scale, sum[i]);
    }
    lanes.put(sum, args.input_grad.as<T>() + at);
  });
}

template <class T>
__global__ void layer_norm_bands_kernel(LayerNormBackwardArgs args, GradientSlot weight_bands,
                                        GradientSlot bias_bands) {
  const Index width = args.input.cols;
  const PackInGrid pack(thread_in_grid(), width);
  const Range rows = ColumnSums::rows_of(args.input, pack.row);
  if (rows.empty()) return;
  const bool aligned =
      are_aligned(args.input, args.output_grad, weight_bands.view, bias_bands.view);
  on_pack<kWidePack>(pack.col, width, aligned, [&](auto lanes) {
    Pack<kWidePack> weight_grad{};
    Pack<kWidePack> bias_grad{};
#pragma unroll 2
    for (Index row = rows.begin; row < rows.end; ++row) {
      const Moments moments = args.moments.as<Moments>()[row];
      const Pack<kWidePack> x = lanes.get(args.input.as<T>() + row * width + pack.col);
      const Pack<kWidePack> grad = lanes.get(args.output_grad.as<T>() + row * width + pack.col);
#pragma unroll
      for (int i = 0; i < kWidePack; ++i) {
        weight_grad[i] = fmaf(grad[i], moments.normalize(x[i]), weight_grad[i]);
        bias_grad[i] += grad[i];
      }
    }
    const Index at = pack.row * weight_bands.view.stride() + pack.col;
    lanes.deposit(weight_grad, weight_bands, at);
    if (args.bias_grad.view.is_given()) lanes.deposit(bias_grad, bias_bands, at);
  });
}

}  // namespace

void layer_norm(const LayerNormArgs& args, CudaStream& stream) {
  with_type(args.input.dtype,
            [&]<class T>(T) { launch_warps<layer_norm_kernel<T>>(stream, args.input.rows, args); });
}

void layer_norm_backward(const LayerNormBackwardArgs& args, CudaStream& stream) {
  const Index each = ColumnSums::scratch_size(args.input);
  auto* scratch = stream.scratch<float>(2 * each);
  const ColumnSums weight_sums(args.input, args.weight_grad, scratch);
  const ColumnSums bias_sums(args.input, args.bias_grad, scratch + each);
  with_type(args.input.dtype, [&]<class T>(T) {
    launch_warps<layer_norm_input_grad_kernel<T>>(stream, args.input.rows, args);
    launch_threads<layer_norm_bands_kernel<T>>(stream, ColumnSums::thread_count(args.input), args,
                                               weight_sums.bands(), bias_sums.bands());
  });
  weight_sums.fold(stream);
  if (args.bias_grad.view.is_given()) bias_sums.fold(stream);
}

}  // namespace lockstep::cuda
