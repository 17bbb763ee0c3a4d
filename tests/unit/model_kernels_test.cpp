// Each kernel against its definition in fp64, at sizes that cross every tile and vector edge.

#include <algorithm>
#include <cmath>
#include <numbers>

#include "unit/each_target.hpp"

namespace lockstep::test {
namespace {

constexpr int kThreads = 3;

HostTensor random_tensor(DType dtype, Index rows, Index cols, Index seed) {
  return {dtype, rows, cols, random_values(rows * cols, seed, dtype)};
}

/// Within a final rounding to the tensor's dtype, and `noise` from fp32 arithmetic.
testing::AssertionResult matches(const HostTensor& actual, const Values& expected,
                                 double noise = 2e-6) {
  return are_close(actual.values(), expected, rounding_of(actual.view().dtype) + 1e-6, noise);
}

struct MatmulCase {
  Index m, n, k;
  bool transpose_a, transpose_b, bias, accumulate;
};

void check_matmul(const MatmulCase& t, DType dtype, DType c_dtype) {
  const HostTensor a =
      random_tensor(dtype, t.transpose_a ? t.k : t.m, t.transpose_a ? t.m : t.k, 1);
  const HostTensor b =
      random_tensor(dtype, t.transpose_b ? t.n : t.k, t.transpose_b ? t.k : t.n, 2);
  const HostTensor bias = random_tensor(dtype, 1, t.n, 3);
  const HostTensor c =
      t.accumulate ? random_tensor(c_dtype, t.m, t.n, 4) : HostTensor(c_dtype, t.m, t.n);
  const Values as = a.values();
  const Values bs = b.values();
  const Values biases = t.bias ? bias.values() : Values(t.n);
  Values expected = t.accumulate ? c.values() : Values(t.m * t.n);
  for (Index i = 0; i < t.m; ++i) {
    for (Index j = 0; j < t.n; ++j) {
      double sum = biases[j];
      for (Index k = 0; k < t.k; ++k) {
        sum += as[t.transpose_a ? k * t.m + i : i * t.k + k] *
               bs[t.transpose_b ? j * t.k + k : k * t.n + j];
      }
      expected[i * t.n + j] += sum;
    }
  }
  cpu::matmul({a.view(), t.transpose_a, b.view(), t.transpose_b,
               t.bias ? bias.view() : TensorView{}, c.view(), t.accumulate},
              kThreads);
  EXPECT_TRUE(matches(c, expected, 2e-4)) << t.m << 'x' << t.n << 'x' << t.k;
}

TEST(Matmul, MatchesInEveryForm) {
  on_each_target([](DType dtype) {
    for (const auto [m, n, k] :
         std::vector<std::array<Index, 3>>{{1, 1, 1}, {101, 197, 5}, {6, 7, 801}, {2, 1733, 3}}) {
      for (int form = 0; form < 16; ++form) {
        const MatmulCase t{
            m, n, k, (form & 1) != 0, (form & 2) != 0, (form & 4) != 0, (form & 8) != 0};
        check_matmul(t, dtype, form % 3 == 0 ? DType::fp32 : dtype);
      }
    }
  });
}

TEST(SumRows, ReplacesOrAccumulates) {
  on_each_target([](DType dtype) {
    const Values values = small_integers(Index{9} * 133, 1);
    const HostTensor input(dtype, 9, 133, values);
    const HostTensor sum(dtype, 1, 133);
    cpu::sum_rows(input.view(), {sum.view(), false}, kThreads);
    cpu::sum_rows(input.view(), {sum.view(), true}, kThreads);
    Values expected(133);
    for (Index i = 0; i < std::ssize(values); ++i) expected[i % 133] += 2 * values[i];
    EXPECT_EQ(sum.values(), expected);
  });
}

double gelu_of(double x) {
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

TEST(Gelu, MatchesTheTanhFormAndKeepsNan) {
  on_each_target([](DType dtype) {
    Values xs = random_values(1001, 1, dtype, 3);
    xs.insert(xs.end(), {0, 16, -16, 32768, -32768, kNan});
    const HostTensor input(dtype, 1, std::ssize(xs), xs);
    const HostTensor output(dtype, 1, std::ssize(xs));
    const HostTensor grad(dtype, 1, std::ssize(xs), Values(xs.size(), 2));
    cpu::gelu(input.view(), output.view(), kThreads);
    cpu::gelu_backward(input.view(), grad.view(), kThreads);
    Values ys;
    Values slopes;
    for (const double x : xs) {
      ys.push_back(gelu_of(x));
      slopes.push_back((gelu_of(x + 0x1p-16) - gelu_of(x - 0x1p-16)) * 0x1p16);
    }
    EXPECT_TRUE(matches(output, ys));
    EXPECT_TRUE(matches(grad, slopes, 5e-6));
  });
}

void check_layer_norm(DType dtype, Index rows, Index cols) {
  const HostTensor x = random_tensor(dtype, rows, cols, 1);
  const HostTensor weight = random_tensor(dtype, 1, cols, 2);
  const HostTensor bias = random_tensor(dtype, 1, cols, 3);
  const HostTensor dy = random_tensor(dtype, rows, cols, 4);
  const HostTensor y(dtype, rows, cols);
  const HostTensor dx(dtype, rows, cols);
  const HostTensor moments(DType::fp32, rows, 2);
  const HostTensor dw(DType::fp32, 1, cols);
  const HostTensor db(dtype, 1, cols, Values(cols, 1));
  cpu::layer_norm({x.view(), weight.view(), bias.view(), 0.25F, y.view(), moments.view()},
                  kThreads);
  cpu::layer_norm_backward({x.view(),
                            weight.view(),
                            moments.view(),
                            dy.view(),
                            dx.view(),
                            {dw.view(), false},
                            {db.view(), true}},
                           kThreads);

  const Values w = weight.values();
  const Values b = bias.values();
  const auto width = static_cast<double>(cols);
  Values ys;
  Values dxs;
  Values dws(cols);
  Values dbs(cols, 1);
  for (Index row = 0; row < rows; ++row) {
    Values centred = values_of(x.view().row_range({row, row + 1}));
    const Values grad = values_of(dy.view().row_range({row, row + 1}));
    double mean = 0;
    for (const double value : centred) mean += value / width;
    for (double& value : centred) value -= mean;
    const double scale = 1 / std::sqrt(std::pow(norm_of(centred), 2) / width + 0.25);
    for (Index i = 0; i < cols; ++i) {
      ys.push_back(centred[i] * scale * w[i] + b[i]);
      dws[i] += grad[i] * centred[i] * scale;
      dbs[i] += grad[i];
      double sum = 0;  // Through the whole Jacobian.
      for (Index j = 0; j < cols; ++j) {
        sum += grad[j] * w[j] * scale *
               ((i == j ? 1 : 0) - (1 + centred[i] * centred[j] * scale * scale) / width);
      }
      dxs.push_back(sum);
    }
  }
  EXPECT_TRUE(matches(y, ys));
  EXPECT_TRUE(matches(dx, dxs));
  EXPECT_TRUE(matches(dw, dws, 1e-5));
  EXPECT_TRUE(matches(db, dbs, 1e-5));
}

TEST(LayerNorm, MatchesAtAnyWidth) {
  on_each_target([](DType dtype) {
    for (const Index cols : {1, 7, 32, 131}) check_layer_norm(dtype, 5, cols);
  });
}

TEST(Embedding, GathersRowsAndSumsRepeatedTokensInFp32) {
  on_each_target([](DType dtype) {
    constexpr Index kWidth = 19;
    constexpr Index kRows = 600;
    std::vector<Token> tokens(kRows, 999);  // Adding 1 so often in bf16 would stall at 256.
    std::fill_n(tokens.begin(), 88, 2);
    const Values table = small_integers(1000 * kWidth, 1);
    const Values positions = small_integers(4 * kWidth, 2);
    const HostTensor token_table(dtype, 1000, kWidth, table);
    const HostTensor position_table(dtype, 4, kWidth, positions);
    const HostTensor output(dtype, kRows, kWidth);
    cpu::embed({tokens.data(), 3, token_table.view(), position_table.view(), output.view()},
               kThreads);

    const HostTensor ones(dtype, kRows, kWidth, Values(kRows * kWidth, 1));
    const HostTensor token_grad(dtype, 1000, kWidth);
    cpu::embed_backward(
        {tokens.data(), 3, ones.view(), {token_grad.view(), false}, {position_table.view(), true}},
        kThreads);

    Values outputs;
    Values token_grads(table.size());
    Values position_grads = positions;
    for (Index row = 0; row < kRows; ++row) {
      for (Index i = 0; i < kWidth; ++i) {
        outputs.push_back(table[tokens[row] * kWidth + i] + positions[row % 3 * kWidth + i]);
        ++token_grads[tokens[row] * kWidth + i];
        ++position_grads[row % 3 * kWidth + i];
      }
    }
    EXPECT_EQ(output.values(), outputs);
    EXPECT_EQ(token_grad.values(), token_grads);
    EXPECT_EQ(position_table.values(), position_grads);
  });
}

Values softmax(Values scores) {
  const double peak = std::ranges::max(scores);
  double total = 0;
  for (double& score : scores) total += score = std::exp(score - peak);
  for (double& score : scores) score /= total;
  return scores;
}

TEST(CrossEntropy, MatchesAndLeavesIgnoredTargetsOut) {
  on_each_target([](DType dtype) {
    constexpr Index kCols = 261;
    const std::vector<Token> targets{0, kIgnoredTarget, kCols - 1, 17};
    Values scores = random_values(4 * kCols, 1, dtype, 4);
    scores[kCols] = kNan;
    scores[3 * kCols] = 1024;  // Its exponential overflows.
    const HostTensor logits(dtype, 4, kCols, scores);
    Values grads;
    double loss = 1024 - scores[3 * kCols + 17];
    for (Index row = 0; row < 4; ++row) {
      Values p =
          row == 1 ? Values(kCols) : softmax(values_of(logits.view().row_range({row, row + 1})));
      if (row % 2 == 0) loss -= std::log(p[targets[row]]);
      if (row != 1) p[targets[row]] -= 1;
      for (const double value : p) grads.push_back(4 * value);
    }

    LossTally tally;
    const float scale = 16;
    cpu::cross_entropy({logits.view(), targets.data(), &tally}, kThreads);
    EXPECT_TRUE(are_close(logits.values(), scores, 0));
    cpu::cross_entropy({logits.view(), targets.data(), &tally, &scale, 0.25F}, kThreads);
    EXPECT_NEAR(tally.loss, 2 * loss, 3e-4);
    EXPECT_EQ(tally.tokens, 6);
    EXPECT_TRUE(matches(logits, grads));
  });
}

TEST(CrossEntropy, ANonFiniteLogitReachesTheGradient) {
  on_each_target([](DType dtype) {
    for (const double bad : {kNan, kInf}) {
      Values scores(20);
      scores[9] = bad;
      const HostTensor logits(dtype, 1, 20, scores);
      const Token target = 0;
      const float scale = 1;
      LossTally tally;
      cpu::cross_entropy({logits.view(), &target, &tally, &scale}, kThreads);
      EXPECT_FALSE(std::isfinite(tally.loss));
      EXPECT_FALSE(std::isfinite(norm_of(logits.values())));
    }
  });
}

struct AttentionOracle {
  Index length, heads, size;
  Values qkv, output_grad;
  Values output = Values(output_grad.size());
  Values qkv_grad = Values(qkv.size());

  void add_query(Index row, Index head) {
    const Index width = heads * size;
    const Index first = row / length * length;
    const auto at = [&](Index token, Index part) {
      return (3 * token + part) * width + head * size;
    };
    const Index out = row * width + head * size;
    const double scale = 1 / std::sqrt(size);
    Values scores(row - first + 1);
    Values grads(scores.size());
    for (Index j = 0; j < std::ssize(scores); ++j) {
      for (Index d = 0; d < size; ++d) {
        scores[j] += qkv[at(row, 0) + d] * qkv[at(first + j, 1) + d] * scale;
        grads[j] += output_grad[out + d] * qkv[at(first + j, 2) + d];
      }
    }
    const Values p = softmax(scores);
    double mean = 0;
    for (Index j = 0; j < std::ssize(p); ++j) mean += p[j] * grads[j];
    for (Index j = 0; j < std::ssize(p); ++j) {
      const double score_grad = p[j] * (grads[j] - mean) * scale;
      for (Index d = 0; d < size; ++d) {
        output[out + d] += p[j] * qkv[at(first + j, 2) + d];
        qkv_grad[at(row, 0) + d] += score_grad * qkv[at(first + j, 1) + d];
        qkv_grad[at(first + j, 1) + d] += score_grad * qkv[at(row, 0) + d];
        qkv_grad[at(first + j, 2) + d] += p[j] * output_grad[out + d];
      }
    }
  }
};

void check_attention(DType dtype, Index length, Index heads, Index size) {
  SCOPED_TRACE(testing::Message() << "length " << length << ", head size " << size);
  const Index rows = 2 * length;
  const HostTensor qkv = random_tensor(dtype, rows, 3 * heads * size, 1);
  const HostTensor output_grad = random_tensor(dtype, rows, heads * size, 2);
  const HostTensor output(dtype, rows, heads * size);
  const HostTensor log_sum_exp(DType::fp32, rows, heads);
  const HostTensor qkv_grad(dtype, rows, 3 * heads * size);
  const AttentionArgs args{length, heads, qkv.view(), output.view(), log_sum_exp.view()};
  cpu::attention(args, kThreads);
  cpu::attention_backward({args, output_grad.view(), qkv_grad.view()}, kThreads);

  AttentionOracle oracle{length, heads, size, qkv.values(), output_grad.values()};
  for (Index task = 0; task < rows * heads; ++task) oracle.add_query(task / heads, task % heads);
  EXPECT_TRUE(matches(output, oracle.output));
  // Backward reads the output as it was stored, so that rounding comes in once more.
  EXPECT_TRUE(matches(qkv_grad, oracle.qkv_grad, 1e-5 + 4 * rounding_of(dtype)));
}

TEST(Attention, MatchesAcrossTileEdges) {
  on_each_target([](DType dtype) {
    check_attention(dtype, 1, 1, 1);
    check_attention(dtype, 33, 3, 7);
    check_attention(dtype, 64, 1, 32);
    check_attention(dtype, 131, 2, 38);
  });
}

}  // namespace
}  // namespace lockstep::test
