// Single CPU kernels on one thread, at the shapes of a pass of `mini`, on each instruction set.

#include "kernels/cpu/targets.hpp"

#include <benchmark/benchmark.h>
#include <hwy/targets.h>

#include <iostream>
#include <vector>

#include "core/cpu/cpu_device.hpp"
#include "core/random.hpp"
#include "kernels/cpu/kernels.hpp"

namespace lockstep {
namespace {

constexpr Index kTokens = 1024;
constexpr Index kWidth = 384;

class Tensors {
 public:
  TensorView random(Index rows, Index cols, DType dtype = DType::fp32) {
    std::vector<float> values(rows * cols);
    Random(buffers_.size()).fill_normal(values, 0.1);
    const TensorView view{
        buffers_.emplace_back(allocate_host_memory(rows * cols * size_of(dtype))).data(), dtype,
        rows, cols};
    cpu::convert({values.data(), DType::fp32, rows, cols}, view, 1);
    return view;
  }

 private:
  std::vector<Buffer> buffers_;
};

void report_rate(benchmark::State& state, const char* unit, Index each) {
  state.counters[unit] = {static_cast<double>(each), benchmark::Counter::kIsIterationInvariantRate};
}

/// The rate, and its share of what the core's fp32 multiply-adds reach.
void report_flops(benchmark::State& state, Index each) {
  report_rate(state, "FLOP", each);
  state.counters["% of peak"] = {100 * static_cast<double>(each) / cpu::peak_flops_of_a_core(),
                                 benchmark::Counter::kIsIterationInvariantRate};
}

cpu::Arithmetic arithmetic_for(DType dtype) {
  const bool is_native = dtype == DType::bf16 && cpu::objection_to_bf16_pairs().empty();
  return is_native ? cpu::Arithmetic::bf16_pairs : cpu::Arithmetic::fp32;
}

enum class MatmulKind : std::uint8_t { forward, input_grad, weight_grad };

void matmul(benchmark::State& state, MatmulKind kind, DType dtype) {
  Tensors tensors;
  const TensorView x = tensors.random(kTokens, state.range(0), dtype);
  const TensorView w = tensors.random(state.range(0), state.range(1), dtype);
  const TensorView y = tensors.random(kTokens, state.range(1), dtype);
  MatmulArgs args{.a = x, .b = w, .c = y};
  if (kind == MatmulKind::input_grad) args = {.a = y, .b = w, .transpose_b = true, .c = x};
  if (kind == MatmulKind::weight_grad) args = {.a = x, .transpose_a = true, .b = y, .c = w};
  while (state.KeepRunning()) cpu::matmul(args, arithmetic_for(dtype), 1);
  report_flops(state, 2 * kTokens * w.size());
}

void attention(benchmark::State& state, bool backward, DType dtype) {
  constexpr Index kSeqLen = 256;
  Tensors tensors;
  const AttentionArgs args{kSeqLen, 6, tensors.random(kTokens, 3 * kWidth, dtype),
                           tensors.random(kTokens, kWidth, dtype), tensors.random(kTokens, 6)};
  const AttentionBackwardArgs back{args, tensors.random(kTokens, kWidth, dtype),
                                   tensors.random(kTokens, 3 * kWidth, dtype)};
  const cpu::Arithmetic arithmetic = arithmetic_for(dtype);
  cpu::attention(args, arithmetic, 1);
  while (state.KeepRunning())
    backward ? cpu::attention_backward(back, arithmetic, 1) : cpu::attention(args, arithmetic, 1);
  report_flops(state, (backward ? 5 : 2) * kTokens * kSeqLen * kWidth);
}

void layer_norm(benchmark::State& state) {
  Tensors tensors;
  const LayerNormArgs args{Norm::layer,
                           tensors.random(kTokens, kWidth),
                           tensors.random(1, kWidth),
                           tensors.random(1, kWidth),
                           1e-5F,
                           tensors.random(kTokens, kWidth),
                           tensors.random(kTokens, 2)};
  while (state.KeepRunning()) cpu::layer_norm(args, 1);
  report_rate(state, "bytes", 2 * args.input.bytes());
}

void swiglu(benchmark::State& state) {
  Tensors tensors;
  const SwiGluArgs args{tensors.random(kTokens, 8 * kWidth), tensors.random(kTokens, 4 * kWidth)};
  while (state.KeepRunning()) cpu::swiglu(args, 1);
  report_rate(state, "bytes", 3 * args.output.bytes());
}

/// The two passes of the step, over arrays that no cache holds.
void step_pass(benchmark::State& state, bool updates) {
  constexpr Index kBlocks = 4096;
  Tensors tensors;
  std::vector<Block> blocks(kBlocks);
  for (Index index = 0; index < kBlocks; ++index)
    blocks[index] = {index * kBlockSize, index * kBlockSize, 0, kBlockSize};
  const auto array = [&] {
    return BlockArray{tensors.random(kBlocks, kBlockSize).data, DType::fp32, 0};
  };
  UpdateCoefficients coefficients{};
  coefficients.active = true;
  coefficients.unscale = coefficients.clip = coefficients.rest1 = coefficients.rest2 =
      coefficients.decay = coefficients.eps = 1;
  std::vector<BlockStats> stats(kBlocks);
  const AdamWArgs args{{blocks.data(), kBlocks}, &coefficients, array(), array(), array(), array()};
  while (state.KeepRunning())
    updates ? cpu::adamw(args, 1) : cpu::analyse({args.blocks, args.gradients, stats.data()}, 1);
  report_rate(state, "bytes", (updates ? 28 : 4) * kBlocks * kBlockSize);
}

void linear_layers(benchmark::internal::Benchmark* shapes) {
  shapes->Args({kWidth, 3 * kWidth})
      ->Args({kWidth, kWidth})
      ->Args({kWidth, 4 * kWidth})
      ->Args({4 * kWidth, kWidth});
}

// NOLINTBEGIN(bugprone-throwing-static-initialization, cert-err58-cpp)
BENCHMARK_CAPTURE(matmul, forward, MatmulKind::forward, DType::fp32)->Apply(linear_layers);
BENCHMARK_CAPTURE(matmul, input_grad, MatmulKind::input_grad, DType::fp32)->Apply(linear_layers);
BENCHMARK_CAPTURE(matmul, weight_grad, MatmulKind::weight_grad, DType::fp32)->Apply(linear_layers);
BENCHMARK_CAPTURE(matmul, bf16, MatmulKind::forward, DType::bf16)->Args({kWidth, 4 * kWidth});
BENCHMARK_CAPTURE(attention, forward, false, DType::fp32);
BENCHMARK_CAPTURE(attention, backward, true, DType::fp32);
BENCHMARK_CAPTURE(attention, forward_bf16, false, DType::bf16);
BENCHMARK_CAPTURE(attention, backward_bf16, true, DType::bf16);
BENCHMARK(layer_norm);
BENCHMARK(swiglu);
BENCHMARK_CAPTURE(step_pass, analyse, false);
BENCHMARK_CAPTURE(step_pass, update, true);
// NOLINTEND(bugprone-throwing-static-initialization, cert-err58-cpp)

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  // Left to find this itself, the library's version 1.7 deletes it after the first run.
  benchmark::BenchmarkReporter* const reporter = benchmark::CreateDefaultDisplayReporter();
  for (const auto target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    std::cout << hwy::TargetName(target) << ": a peak of "
              << lockstep::cpu::peak_flops_of_a_core() / 1e9 << " GFLOP/s\n";
    benchmark::RunSpecifiedBenchmarks(reporter);
  }
}
