#include <cmath>
#include <cstdint>
#include <numeric>

#include "optim/reference_math.hpp"
#include "unit/each_target.hpp"

namespace lockstep::test {
namespace {

constexpr int kThreads = 2;

TEST(Convert, WidensEveryPatternExactly) {
  std::vector<std::uint16_t> patterns(0x10000);
  std::iota(patterns.begin(), patterns.end(), 0);
  on_each_target([&](DType dtype) {
    if (dtype == DType::fp32) return;
    const TensorView from = flat_view(patterns.data(), dtype, std::ssize(patterns));
    const HostTensor to(DType::fp32, 1, from.size());
    cpu::convert(from, to.view(), kThreads);
    EXPECT_TRUE(are_close(to.values(), values_of(from), 0));
  });
}

TEST(Convert, RoundsToNearestEvenAroundEveryTie) {
  // Every fp32 whose low 12 bits are 0, and both neighbours: that takes in all ties of both types.
  std::vector<std::uint32_t> patterns;
  for (std::uint32_t high = 0; high < 1U << 20; ++high) {
    for (const std::uint32_t off : {-1U, 0U, 1U}) patterns.push_back((high << 12) + off);
  }
  const TensorView from = flat_view(patterns.data(), DType::fp32, std::ssize(patterns));
  const HostTensor bf16(DType::bf16, 1, from.size(), values_of(from));
  const HostTensor fp16(DType::fp16, 1, from.size(), values_of(from));
  on_each_target([&](DType dtype) {
    if (dtype == DType::fp32) return;
    std::vector<std::uint16_t> rounded(patterns.size());
    const TensorView to = flat_view(rounded.data(), dtype, from.size());
    cpu::convert(from, to, kThreads);
    EXPECT_TRUE(are_close(values_of(to), (dtype == DType::bf16 ? bf16 : fp16).values(), 0));
  });
}

TEST(ReferenceRounding, MatchesKnownValues) {
  EXPECT_EQ(reference::round_to(DType::bf16, 257), 256);
  EXPECT_EQ(reference::round_to(DType::bf16, 259), 260);
  EXPECT_EQ(reference::round_to(DType::fp16, 65519), 65504);
  EXPECT_EQ(reference::round_to(DType::fp16, -65520), -kInf);
  EXPECT_EQ(reference::round_to(DType::fp16, 0x1p-25), 0);
  EXPECT_EQ(reference::round_to(DType::fp16, 0x1.8p-24), 0x1p-23);
}

BlockStats analyse_one(Values values, DType dtype) {
  const Block block{0, static_cast<std::int32_t>(values.size())};
  values.resize(kBlockSize, kNan);  // Padding must not be read.
  const HostTensor gradients(dtype, 1, kBlockSize, values);
  BlockStats stats{kNan, kNan};
  cpu::analyse({&block, 1, gradients.view(), &stats}, kThreads);
  return stats;
}

TEST(Analyse, MeasuresEveryLength) {
  on_each_target([](DType dtype) {
    for (const Index length : {0, 1, 3, 15, 16, 17, 33, 127, 4095, 4096}) {
      const Values values = random_values(length, length, dtype);
      double largest = 0;
      for (const double value : values) largest = std::max(largest, std::abs(value));
      const BlockStats stats = analyse_one(values, dtype);
      EXPECT_NEAR(std::sqrt(stats.sum_squares), norm_of(values), 1e-12) << length;
      EXPECT_EQ(stats.largest, largest) << length;
    }
  });
}

TEST(Analyse, ABlocksBitsDoNotDependOnItsNeighbours) {
  on_each_target([](DType dtype) {
    std::vector<Block> blocks(23, {0, kBlockSize});
    blocks[3].length = 1001;
    blocks[9].length = 0;
    const HostTensor gradients(dtype, 23, kBlockSize, random_values(23 * kBlockSize, 1));
    std::vector<BlockStats> stats(23, {kNan, kNan});
    cpu::analyse({blocks.data(), 23, gradients.view(), stats.data()}, kThreads);
    for (Index i = 0; i < 23; ++i) {
      const Range used{i * kBlockSize, i * kBlockSize + blocks[i].length};
      const BlockStats alone = analyse_one(values_of(gradients.view().elements(used)), dtype);
      EXPECT_EQ(stats[i].sum_squares, alone.sum_squares) << i;
      EXPECT_EQ(stats[i].largest, alone.largest) << i;
    }
  });
}

TEST(Analyse, SeesANonFiniteValueInEveryLane) {
  on_each_target([](DType dtype) {
    for (Index at = 0; at < 70; ++at) {
      for (const double bad : {kNan, kInf, -kInf}) {
        Values values(70, 1);
        values[at] = bad;
        EXPECT_FALSE(std::isfinite(analyse_one(values, dtype).sum_squares)) << at;
      }
    }
  });
}

void check_update(DType weight_dtype, DType gradient_dtype) {
  // A whole block, a short one, and one of an inactive tensor.
  const std::array<Block, 3> blocks{{{0, kBlockSize}, {0, 37}, {1, 100}}};
  const UpdateCoefficients c{true,  0.25F,  0.5F,  0.9F, 0.1F, 0.99F,
                             0.01F, 0.999F, 0.01F, 1.5F, 1e-3F};
  const std::array coefficients{c, UpdateCoefficients{}};
  const Index size = 3 * kBlockSize;
  const Values g = random_values(size, 1, gradient_dtype);
  Values m = random_values(size, 2);
  Values v = random_values(size, 3);
  for (double& value : v) value = std::abs(value);
  Values master = random_values(size, 4, weight_dtype);
  const HostTensor gradients(gradient_dtype, 1, size, g);
  const HostTensor ms(DType::fp32, 1, size, m);
  const HostTensor vs(DType::fp32, 1, size, v);
  const HostTensor masters(DType::fp32, 1, size, master);
  const HostTensor copy(weight_dtype, 1, size, master);
  const TensorView weights = weight_dtype == DType::fp32 ? masters.view() : copy.view();
  cpu::update({blocks.data(), 3, coefficients.data(), gradients.view(), ms.view().as<float>(),
               vs.view().as<float>(), masters.view().as<float>(), weights},
              kThreads);

  for (Index i = 0; i < kBlockSize + 37; ++i) {
    m[i] = c.beta1 * m[i] + c.rest1 * g[i] / 8;
    v[i] = c.beta2 * v[i] + c.rest2 * g[i] * g[i] / 64;
    master[i] = c.decay * master[i] - c.step_size * m[i] / (std::sqrt(v[i]) * 1.5 + c.eps);
  }
  EXPECT_TRUE(are_close(ms.values(), m, 3e-7, 1e-8));
  EXPECT_TRUE(are_close(vs.values(), v, 3e-7));
  EXPECT_TRUE(are_close(masters.values(), master, 3e-7, 1e-7));
  EXPECT_EQ(values_of(weights), HostTensor(weight_dtype, 1, size, masters.values()).values());
  EXPECT_EQ(gradients.values(), g);
}

TEST(Update, FollowsTheFormulaAndTouchesNothingElse) {
  on_each_target([](DType weights) {
    for (const DType gradients : kAllDTypes) check_update(weights, gradients);
  });
}

TEST(SumArrays, AddsInFp32AndRoundsOnce) {
  on_each_target([](DType dtype) {
    const HostTensor large(dtype, 1, 21, Values(21, 2048));
    const HostTensor one(dtype, 1, 21, Values(21, 1));
    std::vector<const void*> terms(17, one.view().data);
    terms.front() = large.view().data;
    cpu::sum_arrays(terms, large.view(), kThreads);
    EXPECT_EQ(large.values(), Values(21, 2064));
  });
}

}  // namespace
}  // namespace lockstep::test
