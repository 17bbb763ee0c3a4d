#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>

#include "core/device_array.hpp"
#include "kernels/each_target.hpp"
#include "optim/verify/reference_math.hpp"

namespace lockstep::test {
namespace {

OptimizerOps& ops() { return *backend().optimizer_ops; }

template <class Bits>
Values converted(const std::vector<Bits>& patterns, DType from, DType to) {
  Trial trial = new_trial();
  const TensorView result = trial.blank(to, 1, std::ssize(patterns));
  ops().convert(flat_view(trial.array(patterns), from, result.size()), result, stream());
  return trial.read(result);
}

TEST(Convert, WidensEveryPatternExactly) {
  std::vector<std::uint16_t> patterns(0x10000);
  std::iota(patterns.begin(), patterns.end(), 0);
  on_each_target([&](DType dtype) {
    if (dtype == DType::fp32) return;
    const TensorView from = flat_view(patterns.data(), dtype, std::ssize(patterns));
    EXPECT_TRUE(are_close(converted(patterns, dtype, DType::fp32), values_of(from), 0));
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
    EXPECT_TRUE(are_close(converted(patterns, DType::fp32, dtype),
                          (dtype == DType::bf16 ? bf16 : fp16).values(), 0));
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

std::vector<BlockStats> analyse(const std::vector<Block>& blocks, const Values& values,
                                DType dtype) {
  Trial trial = new_trial();
  BlockStats* stats = trial.array(std::vector<BlockStats>(blocks.size(), {kNan, kNan}));
  ops().analyse({{trial.array(blocks), std::ssize(blocks)},
                 {trial.tensor(dtype, 1, std::ssize(values), values).data, dtype},
                 stats},
                stream());
  return download(stream(), stats, std::ssize(blocks));
}

BlockStats analyse_one(Values values, DType dtype) {
  const Block block{.length = static_cast<std::int32_t>(values.size())};
  values.resize(kBlockSize, kNan);  // Padding must not be read.
  return analyse({block}, values, dtype).front();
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
    std::vector<Block> blocks;
    for (Index i = 0; i < 23; ++i)
      blocks.push_back({.position = i * kBlockSize, .length = kBlockSize});
    blocks[3].length = 1001;
    blocks[9].length = 0;
    const HostTensor gradients(dtype, 23, kBlockSize, random_values(23 * kBlockSize, 1));
    const std::vector<BlockStats> stats = analyse(blocks, gradients.values(), dtype);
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

void check_update(DType weight_dtype, DType gradient_dtype, bool has_master, bool amsgrad) {
  // A whole block, a short one, and one of an inactive tensor.
  const std::vector<Block> blocks{
      {0, 0, 0, kBlockSize}, {kBlockSize, kBlockSize, 0, 37}, {2 * kBlockSize, 0, 1, 100}};
  const UpdateCoefficients c{true,  0.25F,  0.5F,  0.9F, 0.1F, 0.99F,
                             0.01F, 0.999F, 0.01F, 1.5F, 1e-3F};
  const std::vector coefficients{c, UpdateCoefficients{}};
  const Index size = 3 * kBlockSize;
  const Values g = random_values(size, 1, gradient_dtype);
  Values m = random_values(size, 2);
  Values v = random_values(size, 3);
  for (double& value : v) value = std::abs(value);
  Values highest(v.rbegin(), v.rend());
  Values master = random_values(size, 4, weight_dtype);
  Trial trial = new_trial();
  const TensorView gradients = trial.tensor(gradient_dtype, 1, size, g);
  const TensorView ms = trial.tensor(DType::fp32, 1, size, m);
  const TensorView vs = trial.tensor(DType::fp32, 1, size, v);
  const TensorView maxima = trial.tensor(DType::fp32, 1, size, highest);
  const TensorView masters = trial.tensor(DType::fp32, 1, size, master);
  const TensorView weights = trial.tensor(weight_dtype, 1, size, master);
  ops().adamw({.blocks = {trial.array(blocks), 3},
               .coefficients = trial.array(coefficients),
               .gradients = {gradients.data, gradient_dtype},
               .weights = {.dtype = weight_dtype,
                           .by_tensor = trial.array<void*>(
                               {weights.data, weights.address_of(2 * kBlockSize)})},
               .m = {ms.data},
               .v = {vs.data},
               .v_max = {amsgrad ? maxima.data : nullptr},
               .master = {has_master ? masters.data : nullptr}},
              stream());

  for (Index i = 0; i < kBlockSize + 37; ++i) {
    m[i] = c.beta1 * m[i] + c.rest1 * g[i] / 8;
    v[i] = c.beta2 * v[i] + c.rest2 * g[i] * g[i] / 64;
    if (amsgrad) highest[i] = std::max(highest[i], v[i]);
    master[i] = c.decay * master[i] -
                c.step_size * m[i] / (std::sqrt(amsgrad ? highest[i] : v[i]) * 1.5 + c.eps);
  }
  EXPECT_TRUE(are_close(trial.read(ms), m, 3e-7, 1e-8));
  EXPECT_TRUE(are_close(trial.read(vs), v, 3e-7));
  EXPECT_TRUE(are_close(trial.read(maxima), highest, 3e-7));
  EXPECT_EQ(trial.read(gradients), g);
  if (has_master) {
    EXPECT_TRUE(are_close(trial.read(masters), master, 3e-7, 1e-7));
    EXPECT_EQ(trial.read(weights), HostTensor(weight_dtype, 1, size, trial.read(masters)).values());
  } else {
    const double rounding = weight_dtype == DType::fp32 ? 0 : rounding_of(weight_dtype);
    EXPECT_TRUE(are_close(trial.read(weights), master, 3e-7 + rounding, 1e-7));
  }
}

TEST(Update, FollowsTheFormulaAndTouchesNothingElse) {
  on_each_target([](DType weights) {
    for (const DType gradients : kAllDTypes) {
      check_update(weights, gradients, false, gradients == weights);
      if (weights != DType::fp32) check_update(weights, gradients, true, gradients != weights);
    }
  });
}

TEST(CopyBlocks, ConvertsBetweenTensorsAndAFlatArrayAndReadsAnAbsentOneAsZeros) {
  const std::vector<Block> table{{4096, 16, 0, 21}, {4128, 0, 1, 2}};
  on_each_target([&](DType from) {
    for (const DType to : kAllDTypes) {
      Trial trial = new_trial();
      const Values values = small_integers(37, 1);
      const BlockArray tensors{
          .dtype = from,
          .by_tensor = trial.array<void*>({trial.tensor(from, 1, 37, values).data, nullptr})};
      const TensorView flat = trial.tensor(to, 1, 35, Values(35, 99));
      const Blocks blocks{trial.array(table), 2};
      BlockStats* stats = trial.array(std::vector<BlockStats>(2, {kNan, kNan}));
      ops().copy_blocks({blocks, tensors, {flat.data, to, 4096}}, stream());
      ops().analyse({blocks, tensors, stats}, stream());
      Values expected(values.begin() + 16, values.end());
      expected.resize(32, 99);
      expected.insert(expected.end(), {0, 0, 99});
      EXPECT_EQ(trial.read(flat), expected);
      EXPECT_EQ(download(stream(), stats, 2).back().sum_squares, 0);
    }
  });
}

TEST(Accumulate, AddsOneTermAtATimeToWhatIsThereOrToZero) {
  on_each_target([](DType dtype) {
    for (const Index size : {8, 21}) {
      Trial trial = new_trial();
      // Each 1 is lost beside 2^24, as their sum would not be.
      Values terms(3 * size, 1);
      terms.back() = 4;
      const TensorView rows = trial.tensor(dtype, 3, size, terms);
      const TensorView sum = trial.tensor(DType::fp32, 1, size, Values(size, 0x1p24));
      const TensorView fresh = trial.blank(DType::fp32, 1, size);
      ops().accumulate({rows, sum, false}, stream());
      ops().accumulate({rows.row_range({0, 2}), fresh, true}, stream());
      Values expected(size, 0x1p24);
      expected.back() += 4;
      EXPECT_EQ(trial.read(sum), expected);
      EXPECT_EQ(trial.read(fresh), Values(size, 2));
    }
  });
}

TEST(Divide, KeepsWhatIsNotFinite) {
  on_each_target([](DType dtype) {
    Trial trial = new_trial();
    const TensorView values =
        trial.tensor(dtype, 1, 11, {3, -6, 9, 0, kNan, kInf, -kInf, 12, 15, 18, 21});
    ops().divide(values, 3, stream());
    EXPECT_TRUE(are_close(trial.read(values), {1, -2, 3, 0, kNan, kInf, -kInf, 4, 5, 6, 7}, 0));
  });
}

TEST(Checksum, SeesEachBitAndPositionAndIsTheSameOnEveryDevice) {
  const auto checksum = [](DType dtype, const Values& values) {
    Trial trial = new_trial();
    auto* words = trial.array(std::vector<std::uint64_t>(kChecksumWords));
    ops().checksum({trial.tensor(dtype, 1, std::ssize(values), values), words}, stream());
    return download(stream(), words, kChecksumWords);
  };
  Values values = small_integers(kBlockSize + 5, 0);
  values.back() = 9;
  std::vector<std::uint64_t> right(kChecksumWords);
  for (Index i = 0; i < std::ssize(values); ++i)
    right[i / kBlockSize] += ChecksumArgs::term(static_cast<float>(values[i]), i);
  for (const Index word : {0, 1}) right[word] = Random::scramble(right[word]);
  on_each_target([&](DType dtype) { EXPECT_EQ(checksum(dtype, values), right); });
  std::swap(values[kBlockSize], values.back());
  EXPECT_NE(checksum(DType::fp32, values), right);
}

TEST(SumByTensor, AddsEachTensorsRuns) {
  Trial trial = new_trial();
  std::vector<BlockStats> stats(100);
  for (double number = 0; BlockStats& block : stats) block.sum_squares = number++;
  auto* squares = trial.array(Values(3, kNan));
  ops().sum_by_tensor({trial.array(stats), trial.array<Range>({{90, 92}, {0, 80}, {99, 100}}),
                       trial.array<Index>({0, 2, 2, 3}), 3, squares},
                      stream());
  EXPECT_EQ(download(stream(), squares, 3), (Values{181 + 79 * 40, 0, 99}));
}

TEST(SmallBatches, EachCountsWhatWasTalliedSinceTheLastAndAnEmptyOneIsLeftOut) {
  Trial trial = new_trial();
  const auto* stats = trial.array(std::vector<BlockStats>(1300, {2, 1, 0}));
  const auto* tallies = trial.array<LossTally>({{9, 2}, {9, 0}, {9, 4}});
  auto* sums = trial.array<SmallBatchSums>({{}});
  for (const Index tallied : {1, 2, 3})
    ops().add_small_batch({stats, 1300, tallies, tallied, sums}, stream());
  EXPECT_EQ(trial.read(flat_view(sums, DType::fp64, 4)),
            (Values{2600.0 / 4 + 2600.0 / 16, 0.75, 6, 2}));
}

TEST(Store, WritesItsValueAndNoMore) {
  Trial trial = new_trial();
  auto* values = trial.array<double>({1, 2, 3});
  ops().store({7.0, values + 1}, stream());
  EXPECT_EQ(download(stream(), values, 3), (Values{1, 7, 3}));
}

TEST(Decide, LooksAtEveryBlockAndTensorOfALargeModel) {
  // More of each than a GPU's deciding threads.
  constexpr Index kCount = 1300;
  const auto decide = [&](const std::vector<BlockStats>& stats) {
    Trial trial = new_trial();
    const DecideArgs args{.nominal_count = 3 * kCount,
                          .largest_gradient = 0x1p63,
                          .lr = trial.array<double>({1}),
                          .ranks = 1,
                          .entries = trial.array<RankEntry>({{}}),
                          .stats_count = kCount,
                          .stats = trial.array(stats),
                          .tally_count = kCount,
                          .tallies = trial.array(std::vector<LossTally>(kCount, {6, 3})),
                          .tensor_count = kCount,
                          .tensors = trial.array(std::vector<TensorOptions>(kCount)),
                          .ranks_without_gradient = trial.array(Values(kCount)),
                          .update_counts = trial.array(std::vector<std::uint64_t>(kCount)),
                          .update_numbers = trial.array(std::vector<std::uint64_t>(kCount, 7)),
                          .tensor_squares = trial.array(Values(kCount)),
                          .usual_norms = trial.array(Values(kCount)),
                          .history = trial.array<NormHistory>({{}}),
                          .factors = trial.array<StepFactors>({{}}),
                          .counters = trial.array<StepCounters>({{}}),
                          .result = trial.array<StepResult>({{}})};
    ops().decide(args, stream());
    const StepResult result = download(stream(), args.result, 1).front();
    EXPECT_EQ(download(stream(), args.update_counts, kCount),
              std::vector<std::uint64_t>(kCount, result.skipped() ? 0 : 1));
    EXPECT_EQ(download(stream(), args.update_numbers, kCount),
              download(stream(), args.update_counts, kCount));
    auto* coefficients = trial.array(std::vector<UpdateCoefficients>(kCount));
    ops().prepare_adamw(
        {args.factors, trial.array<GroupSettings>({{}}), kCount, args.tensors, args.update_numbers},
        coefficients, stream());
    EXPECT_EQ(std::ranges::count(download(stream(), coefficients, kCount), true,
                                 &UpdateCoefficients::active),
              result.skipped() ? 0 : kCount);
    EXPECT_EQ(result.loss, 2);
    EXPECT_EQ(result.count, 3 * kCount);
    return result;
  };
  std::vector<BlockStats> stats(kCount, {13, 1});
  for (Index tensor = 0; tensor < kCount; ++tensor)
    stats[tensor].tensor = static_cast<double>(tensor);
  EXPECT_EQ(decide(stats).grad_norm, 130);
  for (const Index bad : {1299, 1030, 1030 - 512, 400}) {
    stats[bad].sum_squares = kNan;
    EXPECT_EQ(decide(stats).bad_tensor, bad);
  }
}

TEST(Decide, FoldsStatisticsAndNamesTheFirstBadTensorOrElseTheLargest) {
  std::vector<BlockStats> stats;
  for (Index i = 0; i < 2 * kFoldWidth + 3; ++i) stats.push_back({2, 1, static_cast<double>(i)});
  stats[700].largest = stats[3000].largest = 5;
  stats[kFoldWidth + 1].largest = 9;
  stats[kFoldWidth + 900].sum_squares = kNan;
  stats[kFoldWidth + 600].sum_squares = kInf;
  Trial trial = new_trial();
  auto* folded = trial.array(std::vector<BlockStats>(3));
  ops().fold({trial.array(stats), std::ssize(stats), folded}, stream());
  EXPECT_TRUE(are_close(trial.read(flat_view(folded, DType::fp64, 9)),
                        {2 * kFoldWidth, 5, 700, kNan, 9, kFoldWidth + 600, 6, 1, 2 * kFoldWidth},
                        0));
}

TEST(SumArrays, AddsInFp32AndRoundsOnce) {
  if (on_gpu()) GTEST_SKIP() << "is the host communicator's";
  on_each_target([](DType dtype) {
    const HostTensor large(dtype, 1, 21, Values(21, 2048));
    const HostTensor one(dtype, 1, 21, Values(21, 1));
    std::vector<const void*> terms(17, one.view().data);
    terms.front() = large.view().data;
    cpu::sum_arrays(terms, large.view(), 2);
    EXPECT_EQ(large.values(), Values(21, 2064));
  });
}

}  // namespace
}  // namespace lockstep::test
