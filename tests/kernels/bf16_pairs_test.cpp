// vdpbf16ps and its stand-in, bit for bit against the instruction's definition.

#include <cmath>

#include "kernels/each_target.hpp"

namespace lockstep::test {
namespace {

class Bf16PairsBits : public testing::Test {
 protected:
  void SetUp() override {
    const std::string target = cpu::instruction_set();
    if (on_gpu() || !target.starts_with("AVX")) GTEST_SKIP() << "needs a CPU with AVX2";
    // A build may leave AVX-512 out, and the instruction with it.
    if (target == "AVX2") kinds.resize(1);
  }

  std::vector<cpu::Arithmetic> kinds = kinds_of_pairs();
};

/// One multiply-add of the instruction, which reads and writes subnormal numbers as zero.
float defined_step(float a, float b, float sum) {
  const auto flushed = [](float x) { return std::fpclassify(x) == FP_SUBNORMAL ? 0 : x; };
  return flushed(std::fma(flushed(a), flushed(b), sum));
}

Values defined_product(const Values& a, const Values& b, Index rows, Index cols, Index depth) {
  Values sums;
  for (Index i = 0; i < rows * cols; ++i) {
    float sum = 0;
    for (Index pair = 0; pair < depth; pair += 2) {
      for (Index k = std::min(pair + 1, depth - 1); k >= pair; --k)
        sum = defined_step(static_cast<float>(a[i / cols * depth + k]),
                           static_cast<float>(b[k * cols + i % cols]), sum);
    }
    sums.push_back(sum);
  }
  return sums;
}

Values transposed(const Values& matrix, Index cols) {
  const Index rows = std::ssize(matrix) / cols;
  Values result(matrix.size());
  for (Index i = 0; i < std::ssize(matrix); ++i) result[i % cols * rows + i / cols] = matrix[i];
  return result;
}

TEST_F(Bf16PairsBits, AreThoseOfTheDefinitionInEveryForm) {
  constexpr Index kRows = 13;
  constexpr Index kCols = 70;
  constexpr Index kDepth = 201;
  // Sums of many magnitudes, whose bits show their order. Row 0 is subnormal, and the products of
  // row 1 with column 1 are.
  Values a = random_values(kRows * kDepth, 1, DType::bf16);
  Values b = random_values(kDepth * kCols, 2, DType::bf16);
  for (Index k = 0; k < kDepth; ++k) {
    for (Index row = 2; row < kRows; ++row) a[row * kDepth + k] *= std::exp2(k % 11);
    a[k] = 0x1p-130;
    b[k * kCols] = 0x1p100;
    a[kDepth + k] = b[k * kCols + 1] = 0x1p-65;
  }
  const Values expected = defined_product(a, b, kRows, kCols, kDepth);
  ASSERT_EQ(expected[0], 0);
  ASSERT_EQ(expected[kCols + 1], 0);

  for (int form = 0; form < 4; ++form) {
    const bool transpose_a = (form & 1) != 0;
    const bool transpose_b = (form & 2) != 0;
    const HostTensor left = transpose_a
                                ? HostTensor(DType::bf16, kDepth, kRows, transposed(a, kDepth))
                                : HostTensor(DType::bf16, kRows, kDepth, a);
    const HostTensor right = transpose_b
                                 ? HostTensor(DType::bf16, kCols, kDepth, transposed(b, kCols))
                                 : HostTensor(DType::bf16, kDepth, kCols, b);
    const auto product = [&](cpu::Arithmetic arithmetic) {
      const HostTensor c(DType::fp32, kRows, kCols);
      cpu::matmul({left.view(), transpose_a, right.view(), transpose_b, {}, c.view()}, arithmetic,
                  2);
      return c.values();
    };
    for (const cpu::Arithmetic arithmetic : kinds) EXPECT_EQ(product(arithmetic), expected) << form;
    EXPECT_NE(product(cpu::Arithmetic::fp32), expected);
  }
}

TEST_F(Bf16PairsBits, FollowNeitherTheThreadCountNorTheKind) {
  const auto random = [](Index rows, Index cols) {
    return HostTensor(DType::bf16, rows, cols, random_values(rows * cols, rows + cols));
  };
  const HostTensor x = random(1601, 100);
  const HostTensor dy = random(1601, 210);
  const HostTensor qkv = random(140, 192);
  const HostTensor output_grad = random(140, 96);
  std::vector<std::vector<Values>> outcomes;
  for (const cpu::Arithmetic arithmetic : kinds) {
    for (const int threads : {1, 3, 8}) {
      const HostTensor dw(DType::fp32, 100, 210);
      const HostTensor db(DType::fp32, 1, 210);
      cpu::matmul({.a = x.view(),
                   .transpose_a = true,
                   .b = dy.view(),
                   .c = dw.view(),
                   .bias_grad = {{db.view()}, BiasGradient::Source::b}},
                  arithmetic, threads);
      const HostTensor output(DType::bf16, 140, 96);
      const HostTensor log_sum_exp(DType::fp32, 140, 4);
      const HostTensor qkv_grad(DType::bf16, 140, 192);
      const AttentionArgs args{70, 4, qkv.view(), output.view(), log_sum_exp.view()};
      cpu::attention(args, arithmetic, threads);
      cpu::attention_backward({args, output_grad.view(), qkv_grad.view()}, arithmetic, threads);
      outcomes.push_back({dw.values(), db.values(), output.values(), qkv_grad.values()});
      EXPECT_TRUE(outcomes.back() == outcomes.front()) << threads;
    }
  }
}

}  // namespace
}  // namespace lockstep::test
