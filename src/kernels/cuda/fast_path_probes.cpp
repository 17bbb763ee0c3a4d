#include "kernels/cuda/fast_path_probes.hpp"

#include <cmath>
#include <limits>
#include <numeric>

#include "core/device_array.hpp"
#include "core/random.hpp"
#include "kernels/cuda/kernels.hpp"

namespace lockstep::cuda {
namespace {

constexpr Index kSeqLen = 128;
constexpr Index kRows = 2 * kSeqLen;
constexpr Index kHeads = 4;
constexpr Index kWidth = kHeads * 32;

/// The tensors of one probe.
class Workbench {
 public:
  Workbench(DType dtype, Device& device, Stream& stream)
      : dtype_(dtype), device_(device), stream_(CudaStream::of(stream)) {}

  TensorView input(Index rows, Index cols, double deviation = 1) {
    std::vector<float> values(rows * cols);
    Random(buffers_.size()).fill_normal(values, deviation);
    return upload(values, dtype_, rows, cols);
  }

  /// It starts as NaN, which shows wherever it is not written.
  TensorView output(DType dtype, Index rows, Index cols) {
    const std::vector<float> values(rows * cols, std::numeric_limits<float>::quiet_NaN());
    return outputs_.emplace_back(upload(values, dtype, rows, cols));
  }
  TensorView output(Index cols) { return output(dtype_, kRows, cols); }

  TensorView allocate(DType dtype, Index rows, Index cols) {
    return {buffers_.emplace_back(device_.allocate(rows * cols * size_of(dtype))).data(), dtype,
            rows, cols};
  }

  const std::int32_t* numbers(const std::vector<std::int32_t>& values) {
    const TensorView list = allocate(DType::int32, 1, std::ssize(values));
    stream_.copy_now(list.data, values.data(), list.bytes());
    return list.as<std::int32_t>();
  }

  std::vector<std::vector<float>> results() {
    std::vector<std::vector<float>> results;
    for (const TensorView output : outputs_) {
      const TensorView wide = allocate(DType::fp32, output.rows, output.cols);
      convert(output, wide, stream_);
      results.push_back(download(stream_, wide.as<float>(), wide.size()));
    }
    return results;
  }

 private:
  TensorView upload(const std::vector<float>& values, DType dtype, Index rows, Index cols) {
    const TensorView wide = allocate(DType::fp32, rows, cols);
    const TensorView tensor = allocate(dtype, rows, cols);
    stream_.copy_now(wide.data, values.data(), wide.bytes());
    convert(wide, tensor, stream_);
    return tensor;
  }

  DType dtype_;
  Device& device_;
  CudaStream& stream_;
  std::vector<Buffer> buffers_;
  std::vector<TensorView> outputs_;
  StreamGuard guard_{stream_};
};

/// In the form that the layers use.
MatmulArgs matmul_for(FastPath path, Workbench& bench) {
  constexpr Index kDepth = 64;
  const bool backward = path == FastPath::gelu_gradient;
  MatmulArgs args{.a = bench.input(kRows, kDepth, 1 / std::sqrt(kDepth)),
                  .b = backward ? bench.input(kWidth, kDepth) : bench.input(kDepth, kWidth),
                  .transpose_b = backward,
                  .bias = backward ? TensorView{} : bench.input(1, kWidth),
                  .c = bench.output(kWidth)};
  if (path == FastPath::bias) args.epilogue.addend = bench.input(kRows, kWidth);
  if (path == FastPath::gelu) args.epilogue.gelu_output = bench.output(kWidth);
  if (backward) args.epilogue.gelu_input = bench.input(kRows, kWidth);
  return args;
}

void attend(Workbench& bench, Index seq_len, const Documents& documents, Index window,
            ModelOps& ops, Stream& stream) {
  // With a key for every two heads, and then with one for each.
  for (const Index qkv_width : {2 * kWidth, 3 * kWidth}) {
    const AttentionArgs args{seq_len,
                             kHeads,
                             bench.input(kRows, qkv_width),
                             bench.output(kWidth),
                             bench.allocate(DType::fp32, kRows, kHeads),
                             documents,
                             window};
    ops.attention(args, stream);
    ops.attention_backward({args, bench.input(kRows, kWidth), bench.output(qkv_width)}, stream);
  }
}

}  // namespace

std::vector<std::vector<float>> probe_attention(AttentionMasks masks, DType dtype, ModelOps& ops,
                                                Device& device, Stream& stream) {
  // So short that one key more or less shows.
  constexpr Index kWindow = 5;
  Workbench bench(dtype, device, stream);
  // They make runs of both shapes, of which the last is not full.
  const std::vector<std::int32_t> starts{0, 1, 40, 181, 200, 233, kRows};
  std::vector<std::int32_t> positions(kRows);
  for (std::size_t i = 1; i < starts.size(); ++i)
    std::iota(positions.begin() + starts[i - 1], positions.begin() + starts[i], 0);
  const Documents documents{bench.numbers(positions), bench.numbers(starts), starts.data(),
                            std::ssize(starts) - 1};
  attend(bench, kRows, masks.documents ? documents : Documents{}, masks.window ? kWindow : 0, ops,
         stream);
  return bench.results();
}

std::vector<std::vector<float>> probe(FastPath path, DType dtype, ModelOps& ops, Device& device,
                                      Stream& stream) {
  Workbench bench(dtype, device, stream);
  if (path == FastPath::attention) {
    attend(bench, kSeqLen, {}, 0, ops, stream);
  } else if (path == FastPath::bias_gradient) {
    for (const auto source : {BiasGradient::Source::a, BiasGradient::Source::b}) {
      ops.matmul({.a = bench.input(kRows, kWidth),
                  .transpose_a = true,
                  .b = bench.input(kRows, kWidth),
                  .c = bench.output(DType::fp32, kWidth, kWidth),
                  .bias_grad = {{bench.output(DType::fp32, 1, kWidth)}, source}},
                 stream);
    }
  } else {
    ops.matmul(matmul_for(path, bench), stream);
  }
  return bench.results();
}

bool agree(const std::vector<std::vector<float>>& fast,
           const std::vector<std::vector<float>>& plain, DType dtype) {
  // A few roundings. In fp32, where a matmul may use TF32, those are of 11 bits like fp16's.
  const double tolerance = dtype == DType::bf16 ? 0x1p-6 : 0x1p-9;
  for (std::size_t tensor = 0; tensor < plain.size(); ++tensor) {
    double squared_error = 0;
    double squared_size = 0;
    for (std::size_t i = 0; i < plain[tensor].size(); ++i) {
      squared_error += std::pow(fast[tensor][i] - plain[tensor][i], 2);
      squared_size += std::pow(plain[tensor][i], 2);
    }
    if (!std::islessequal(squared_error, tolerance * tolerance * squared_size)) return false;
  }
  return true;
}

}  // namespace lockstep::cuda
