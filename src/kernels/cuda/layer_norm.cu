// A block takes a few rows at a time, and a thread the same wide pack of each. So the rows stay in
// registers between the passes over them, and so do the thread's weights and their gradients. A row
// that is wider than the block has further packs for each thread, which are read again from the
// cache.

#include <algorithm>
#include <cstdint>

#include "kernels/cuda/column_sums.cuh"
#include "kernels/cuda/kernels.hpp"
#include "kernels/cuda/reduce.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kMostNormThreads = 512;
constexpr int kForwardRows = 4;

/// `narrow` rows have at most one pack for each thread, and `ragged` ones are not aligned.
enum class RowKind : std::uint8_t { narrow, wide, ragged };

using WidePack = Pack<kWidePack>;

/// One row's mean and reciprocal deviation, as forward saved them.
struct alignas(8) Moments {
  float mean;
  float scale;

  __device__ float normalize(float x) const { return (x - mean) * scale; }
};

/// kRows neighbouring rows, of which those past the matrix's end are not written. They are read as
/// its last, since a branch around each load would keep the loads from overlapping.
template <int kRows>
struct RowGroup {
  using Packs = std::array<WidePack, kRows>;

  Index first;
  TensorView shape;

  __device__ bool has(int row) const { return first + row < shape.rows; }
  __device__ Index source_of(int row) const { return has(row) ? first + row : shape.rows - 1; }

  template <class Lanes, class T>
  __device__ Packs get(Lanes lanes, const T* matrix, Index col) const {
    Packs packs;
#pragma unroll
    for (int row = 0; row < kRows; ++row)
      packs[row] = lanes.get(matrix + source_of(row) * shape.cols + col);
    return packs;
  }

  template <class Lanes, class T>
  __device__ void put(Lanes lanes, const Packs& packs, T* matrix, Index col) const {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (has(row)) lanes.put(packs[row], matrix + (first + row) * shape.cols + col);
    }
  }
};

/// This thread's packs of a row. Each call gives body(col, lanes) those of one kind.
template <RowKind kKind>
struct OwnColumns {
  Index width;

  template <class Body>
  __device__ void first(const Body& body) const {
    visit(Index{threadIdx.x} * kWidePack, body);
  }

  template <class Body>
  __device__ void further([[maybe_unused]] const Body& body) const {
    if constexpr (kKind != RowKind::narrow) {
#pragma unroll 1
      for (Index pack = threadIdx.x + blockDim.x; pack * kWidePack < width; pack += blockDim.x)
        visit(pack * kWidePack, body);
    }
  }

  template <class Body>
  __device__ void visit(Index col, const Body& body) const {
    if (col >= width) return;
    const Index count = width - col < kWidePack ? width - col : kWidePack;
    body(col, Lanes<kWidePack, kKind != RowKind::ragged>{static_cast<int>(count)});
  }
};

template <class Lanes>
__device__ float add_squared_deviations(float sum, const WidePack& x, float mean, Lanes lanes) {
#pragma unroll
  for (int i = 0; i < kWidePack; ++i) {
    const float centred = x[i] - mean;
    if (lanes.has(i)) sum = fmaf(centred, centred, sum);
  }
  return sum;
}

template <class T, RowKind kKind>
__global__ void __launch_bounds__(kMostNormThreads, 1) layer_norm_kernel(LayerNormArgs args) {
  using Rows = RowGroup<kForwardRows>;
  const Rows rows{Index{blockIdx.x} * kForwardRows, args.input};
  const OwnColumns<kKind> columns{args.input.cols};
  const float share = 1 / static_cast<float>(args.input.cols);
  const T* input = args.input.as<T>();

  Rows::Packs held{};
  columns.first([&](Index col, auto lanes) { held = rows.get(lanes, input, col); });
  const auto over_rows = [&](const auto& body) {
    columns.first([&](Index col, auto lanes) { body(col, lanes, held); });
    columns.further([&](Index col, auto lanes) { body(col, lanes, rows.get(lanes, input, col)); });
  };

  std::array<float, kForwardRows> means{};
  if (args.kind == Norm::layer) {
    over_rows([&](Index /*col*/, auto /*lanes*/, const Rows::Packs& x) {
#pragma unroll
      for (int row = 0; row < kForwardRows; ++row) {
#pragma unroll
        for (const float value : x[row]) means[row] += value;
      }
    });
    means = across_block<Sum>(means);
#pragma unroll
    for (float& mean : means) mean *= share;
  }

  // A second pass, since E[x^2] - mean^2 cancels when the mean is large.
  std::array<float, kForwardRows> squares{};
  over_rows([&](Index /*col*/, auto lanes, const Rows::Packs& x) {
#pragma unroll
    for (int row = 0; row < kForwardRows; ++row)
      squares[row] = add_squared_deviations(squares[row], x[row], means[row], lanes);
  });
  squares = across_block<Sum>(squares);
  std::array<Moments, kForwardRows> moments;
#pragma unroll
  for (int row = 0; row < kForwardRows; ++row) {
    moments[row] = {means[row], rsqrtf(fmaf(squares[row], share, args.epsilon))};
    if (threadIdx.x == 0 && rows.has(row))
      args.moments.as<Moments>()[rows.first + row] = moments[row];
  }

  over_rows([&](Index col, auto lanes, Rows::Packs x) {
    const WidePack weight = lanes.get(args.weight.as<T>() + col);
    const WidePack bias = args.bias.is_given() ? lanes.get(args.bias.as<T>() + col) : WidePack{};
#pragma unroll
    for (int row = 0; row < kForwardRows; ++row) {
#pragma unroll
      for (int i = 0; i < kWidePack; ++i)
        x[row][i] = fmaf(moments[row].normalize(x[row][i]), weight[i], bias[i]);
    }
    rows.put(lanes, x, args.output.as<T>(), col);
  });
}

/// One pack of the weight, and the sums so far of its gradient and of the bias's.
struct ParameterPacks {
  WidePack weight{};
  WidePack weight_grad{};
  WidePack bias_grad{};
};

/// The work of backward on one group of rows.
template <class T, int kRows>
class NormBackwardRows {
 public:
  using Rows = RowGroup<kRows>;

  /// One pack of each row.
  struct Slice {
    Rows::Packs normal{};
    Rows::Packs output_grad{};
    Rows::Packs addend{};
  };

  __device__ NormBackwardRows(const LayerNormBackwardArgs& args, Index first)
      : args_(args), rows_{first, args.input} {
#pragma unroll
    for (int row = 0; row < kRows; ++row)
      moments_[row] = args.moments.as<Moments>()[rows_.source_of(row)];
  }

  template <class Lanes>
  __device__ Slice read(Index col, Lanes lanes) const {
    const bool has_addend = args_.addend.is_given();
    Slice slice{rows_.get(lanes, args_.input.as<T>(), col),
                rows_.get(lanes, args_.output_grad.as<T>(), col),
                // With no branch: in place of an absent addend, the input is read and dropped.
                rows_.get(lanes, (has_addend ? args_.addend : args_.input).as<T>(), col)};
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
#pragma unroll
      for (float& x : slice.normal[row]) x = moments_[row].normalize(x);
      if (!has_addend) slice.addend[row] = {};
    }
    return slice;
  }

  /// Normalizing ignores a shift and a stretch of the row, so those two parts drop out.
  __device__ void measure(const Slice& slice, const WidePack& weight) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
#pragma unroll
      for (int i = 0; i < kWidePack; ++i) {
        const float grad = slice.output_grad[row][i] * weight[i];
        shift(row) += grad;
        stretch(row) = fmaf(grad, slice.normal[row][i], stretch(row));
      }
    }
  }

  /// For the whole block, between measure() and write().
  __device__ void share_measures() {
    measures_ = across_block<Sum>(measures_);
    const float share = 1 / static_cast<float>(args_.input.cols);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      shift(row) = args_.kind == Norm::layer ? shift(row) * share : 0;
      stretch(row) *= share;
    }
  }

  template <class Lanes>
  __device__ void write(Slice slice, Index col, Lanes lanes, ParameterPacks& parameters) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (!rows_.has(row)) continue;
#pragma unroll
      for (int i = 0; i < kWidePack; ++i) {
        const float normal = slice.normal[row][i];
        const float grad = slice.output_grad[row][i];
        parameters.weight_grad[i] = fmaf(grad, normal, parameters.weight_grad[i]);
        parameters.bias_grad[i] += grad;
        const float rest = fmaf(-normal, stretch(row), grad * parameters.weight[i] - shift(row));
        slice.addend[row][i] = fmaf(rest, moments_[row].scale, slice.addend[row][i]);
      }
    }
    rows_.put(lanes, slice.addend, args_.input_grad.as<T>(), col);
  }

 private:
  __device__ float& shift(int row) { return measures_[row]; }
  __device__ float& stretch(int row) { return measures_[kRows + row]; }

  const LayerNormBackwardArgs& args_;
  Rows rows_;
  std::array<Moments, kRows> moments_{};
  std::array<float, std::size_t{2} * kRows> measures_{};
};

/// A block takes every gridDim-th group of rows. Those are its band, for the parameters' gradients.
template <class T, RowKind kKind>
__global__ void __launch_bounds__(kMostNormThreads, 1)
    layer_norm_backward_kernel(LayerNormBackwardArgs args, TensorView weight_bands,
                               TensorView bias_bands) {
  const OwnColumns<kKind> columns{args.input.cols};
  constexpr int kRows = kKind == RowKind::narrow ? 2 : 1;  // As many as the registers hold.
  const T* weight = args.weight.as<T>();
  const Index band = blockIdx.x * weight_bands.stride();
  const auto load_sums = [&](ParameterPacks& sums, Index col, auto lanes) {
    sums.weight_grad = lanes.get(weight_bands.as<float>() + band + col);
    if (bias_bands.is_given()) sums.bias_grad = lanes.get(bias_bands.as<float>() + band + col);
  };
  const auto store_sums = [&](const ParameterPacks& sums, Index col, auto lanes) {
    lanes.put(sums.weight_grad, weight_bands.as<float>() + band + col);
    if (bias_bands.is_given()) lanes.put(sums.bias_grad, bias_bands.as<float>() + band + col);
  };

  ParameterPacks own;
  columns.first([&](Index col, auto lanes) { own.weight = lanes.get(weight + col); });
  columns.further([&](Index col, auto lanes) { store_sums({}, col, lanes); });
  for (Index group = blockIdx.x; group * kRows < args.input.rows; group += gridDim.x) {
    NormBackwardRows<T, kRows> rows(args, group * kRows);
    columns.further([&](Index col, auto lanes) {
      rows.measure(rows.read(col, lanes), lanes.get(weight + col));
    });
    typename NormBackwardRows<T, kRows>::Slice held;
    columns.first([&](Index col, auto lanes) { held = rows.read(col, lanes); });
    rows.measure(held, own.weight);
    rows.share_measures();
    columns.first([&](Index col, auto lanes) { rows.write(held, col, lanes, own); });
    columns.further([&](Index col, auto lanes) {
      ParameterPacks other{lanes.get(weight + col)};
      load_sums(other, col, lanes);
      rows.write(rows.read(col, lanes), col, lanes, other);
      store_sums(other, col, lanes);
    });
  }
  columns.first([&](Index col, auto lanes) { store_sums(own, col, lanes); });
}

int threads_for_row(Index width) {
  const Index packs = ceil_div(width, kWidePack);
  const Index packs_each = ceil_div(packs, kMostNormThreads);
  return static_cast<int>(round_up(ceil_div(packs, packs_each), kWarpSize));
}

/// Calls body.operator()<T, kKind>(), for rows like those of `matrix` at all these addresses.
template <class Body>
void with_row_type(TensorView matrix, std::initializer_list<const void*> arrays, const Body& body) {
  const bool aligned = matrix.cols % kWidePack == 0 &&
                       std::ranges::all_of(arrays, [](const void* at) { return is_aligned(at); });
  with_type(matrix.dtype, [&]<class T>(T) {
    if (!aligned) return body.template operator()<T, RowKind::ragged>();
    if (matrix.cols > Index{kMostNormThreads} * kWidePack)
      return body.template operator()<T, RowKind::wide>();
    body.template operator()<T, RowKind::narrow>();
  });
}

}  // namespace

void layer_norm(const LayerNormArgs& args, CudaStream& stream) {
  with_row_type(args.input, {args.input.data, args.weight.data, args.bias.data, args.output.data},
                [&]<class T, RowKind kKind>() {
                  launch<layer_norm_kernel<T, kKind>>(stream,
                                                      ceil_div(args.input.rows, kForwardRows),
                                                      threads_for_row(args.input.cols), args);
                });
}

void layer_norm_backward(const LayerNormBackwardArgs& args, CudaStream& stream) {
  // One wave of blocks on an H100. The order of the sums follows it, so it is not asked of the GPU.
  constexpr Index kMultiprocessors = 132;
  constexpr Index kLeastBandRows = 16;
  const int threads = threads_for_row(args.input.cols);
  const Index bands = std::min(kMultiprocessors * (kMostNormThreads / threads),
                               ceil_div(args.input.rows, kLeastBandRows));

  BandSums weight{BandSums::shape(bands, args.input.cols), args.weight_grad};
  BandSums bias{weight.bands, args.bias_grad};
  const Index each = bands * weight.bands.stride();
  weight.bands.data = stream.scratch<float>(2 * each);
  if (args.bias_grad.view.is_given()) bias.bands.data = weight.bands.address_of(each);
  with_row_type(args.input,
                {args.input.data, args.weight.data, args.output_grad.data, args.input_grad.data,
                 args.addend.data},
                [&]<class T, RowKind kKind>() {
                  launch<layer_norm_backward_kernel<T, kKind>>(stream, bands, threads, args,
                                                               weight.bands, bias.bands);
                });
  if (args.weight_grad.view.is_given()) return fold_bands(weight, bias, stream);
  if (args.bias_grad.view.is_given()) fold_bands(bias, {}, stream);
}

}  // namespace lockstep::cuda
