// Whose memory holds what, and what a step leaves in it.

#include <cmath>

#include "api/support.hpp"

namespace lockstep::test {
namespace {

using testing::Each;

constexpr Index kLong = 3 * kBlockSize + 7;

TEST(Buffers, TheCallersGradientsKeepTheirValuesUnlessAllReduced) {
  for (const Reduction reduction : {Reduction::scatter, Reduction::allreduce}) {
    ShardedAdamW optimizer(
        shared_world(),
        {callers("w", Values(kLong), DType::bf16, DType::bf16),
         {"flat", tensor_of({0}), Flat{{1}}}},
        {.max_norm = 1, .loss_scaling = {.initial = 4}, .reduction = reduction, .bucket_size = 1});
    fill(optimizer.gradient(0), Values(kLong, rank() + 1));
    fill(optimizer.gradient(1), {rank() + 1.0});
    optimizer.step();
    const int sum = ranks() * (ranks() + 1) / 2;
    EXPECT_THAT(values_in(optimizer.gradient(0)),
                Each(reduction == Reduction::scatter ? rank() + 1 : sum));
    if (reduction == Reduction::allreduce) {
      EXPECT_THAT(values_in(optimizer.gradient(1)), Each(sum));
    }
    optimizer.zero_gradients();
    for (const ParamId id : {0, 1}) EXPECT_THAT(values_in(optimizer.gradient(id)), Each(0));
  }
}

TEST(Buffers, NeighboursInOneArrayAtAnyAlignmentAreNeitherReadNorWritten) {
  for (const DType dtype : kAllDTypes) {
    const Tensor weights = tensor_of(Values(kLong + 12, 2), dtype);
    const Tensor gradients = tensor_of(Values(kLong + 12, kNan), dtype);
    const auto part = [&](const Tensor& whole, Index first, Index size) {
      return Tensor{matrix_view(whole).address_of(first), dtype, {size}};
    };
    ShardedAdamW optimizer(shared_world(),
                           {{"long", part(weights, 1, kLong), part(gradients, 3, kLong)},
                            {"short", part(weights, kLong + 2, 3), part(gradients, kLong + 5, 3)}},
                           {.adamw = {.lr = 0.5, .weight_decay = 0}, .bucket_size = 1});
    fill(optimizer.gradient(0), Values(kLong, 1));
    fill(optimizer.gradient(1), Values(3, -1));
    EXPECT_NEAR(optimizer.step().grad_norm(), std::sqrt(kLong + 3), 1e-9);
    Values expected(kLong + 12, 2);
    std::fill_n(&expected[1], kLong, 1.5);
    std::fill_n(&expected[kLong + 2], 3, 2.5);
    EXPECT_TRUE(are_close(values_in(weights), expected, 1e-6));
  }
}

TEST(Buffers, S15TheCallersSixteenBitGradientsAreSummedInFp32) {
  ShardedAdamW optimizer(shared_world(), {callers("w", {0}, DType::bf16, DType::bf16)});
  fill(optimizer.gradient(0), {rank() == 0 ? 256.0 : 1.0});
  EXPECT_DOUBLE_EQ(optimizer.step().grad_norm() * ranks(), 255 + ranks());
}

TEST(Buffers, R8EveryRankStartsFromRankZerosWeights) {
  std::vector parameters{callers("w", random_values(kLong, rank())),
                         callers("half", random_values(5, rank(), DType::bf16), DType::bf16),
                         callers("frozen", random_values(kLong, rank())),
                         Parameter{"flat", Flat{{kLong}, DType::fp16}, Flat{{kLong}}}};
  parameters[2].frozen = true;
  ShardedAdamW optimizer(shared_world(), parameters, {.bucket_size = 1});
  EXPECT_EQ(values_in(optimizer.weight(0)), random_values(kLong, 0));
  EXPECT_EQ(state_of(optimizer, Quantity::master, 1), random_values(5, 0, DType::bf16));
  EXPECT_EQ(values_in(optimizer.weight(2)), random_values(kLong, 0));

  EXPECT_THAT([&] { optimizer.step(); },
              throws<UsageError>("flat is Flat, and has been given no value"));
  fill(optimizer.weight(3), random_values(kLong, rank(), DType::fp16));
  fill(optimizer.weight(1), Values(5, rank() + 7));
  optimizer.broadcast_weights();
  EXPECT_EQ(values_in(optimizer.weight(3)), random_values(kLong, 0, DType::fp16));
  EXPECT_EQ(state_of(optimizer, Quantity::master, 3), random_values(kLong, 0, DType::fp16));
  EXPECT_THAT(state_of(optimizer, Quantity::master, 1), Each(7));
}

TEST(Buffers, ABroadcastKeepsTheFinerDigitsOfMastersWhoseWeightsAreUnchanged) {
  ShardedAdamW optimizer(shared_world(), {callers("w", Values(kLong), DType::bf16)},
                         {.bucket_size = 1});
  Values masters(kLong, 1 + 0x1p-12);
  optimizer.write(Quantity::master, 0, floats(masters));
  Values weights(kLong, 1);
  weights.back() = masters.back() = 3;
  if (rank() == 0) fill(optimizer.weight(0), weights);
  optimizer.broadcast_weights();
  EXPECT_EQ(state_of(optimizer, Quantity::master, 0), masters);
}

TEST(Buffers, StateThatIsReadAndWrittenBackGoesOnWithTheSameBits) {
  const auto make = [](Index bucket_size) {
    return ShardedAdamW(
        shared_world(), {callers("w", Values(kLong, 1), DType::bf16)},
        {.adamw = {.amsgrad = true}, .schedule = {.warmup = 9}, .bucket_size = bucket_size});
  };
  const auto step = [](ShardedAdamW& optimizer, Index seed) {
    fill(optimizer.gradient(0), small_integers(kLong, seed + rank()));
    optimizer.step();
  };
  ShardedAdamW first = make(1);
  ShardedAdamW second = make(kLong);
  step(first, 0);
  constexpr std::array kAll{Quantity::master, Quantity::m, Quantity::v, Quantity::v_max};
  for (const Quantity quantity : kAll) second.write(quantity, 0, first.read(quantity, 0));
  second.set_counts(first.step_count(), first.update_counts());
  EXPECT_EQ(values_in(second.weight(0)), values_in(first.weight(0)));
  step(first, 10);
  step(second, 10);
  for (const Quantity quantity : kAll)
    EXPECT_EQ(state_of(second, quantity, 0), state_of(first, quantity, 0));
}

/// Trains tensors of several formats, on gradients that are their own weights.
std::vector<Values> train_announcing(bool announce) {
  std::vector parameters{callers("tied", random_values(kLong, 1)),
                         callers("half", random_values(kLong, 2, DType::bf16), DType::bf16),
                         Parameter{"flat", tensor_of(random_values(9, 3)), Flat{{9}}},
                         callers("last", random_values(kLong, 4))};
  parameters[0].uses = 2;
  ShardedAdamW optimizer(shared_world(), parameters,
                         {.adamw = {.lr = 0.1},
                          .max_norm = 1,
                          .bucket_size = 1,
                          .defer_gather = announce,
                          .check_every = 0});
  const ContextState& state = internals_of(context());
  for (int step = 0; step < 3; ++step) {
    optimizer.zero_gradients();
    // The ranks finish in different orders, and the last has no part in the middle step.
    for (ParamId turn = 0; turn < 5; ++turn) {
      const ParamId id = (turn + rank()) % 5 % 4;
      if (step == 1 && rank() == 2) continue;
      const TensorView weight = matrix_view(optimizer.weight(id));
      state.model_ops().sum_rows(weight, {matrix_view(optimizer.gradient(id)), true},
                                 state.stream());
      if (announce) optimizer.finish_gradient(id);
    }
    optimizer.step();
  }
  std::vector<Values> weights;
  for (ParamId id = 0; id < 4; ++id) weights.push_back(values_in(optimizer.weight(id)));
  return weights;
}

TEST(Buffers, S18AnnouncingGradientsAndDeferringTheGatherChangeNoBit) {
  EXPECT_TRUE(train_announcing(true) == train_announcing(false));
}

/// The moments and weights after steps in which some gradients are missing on some or all ranks.
std::vector<Values> train_with_gaps(bool lend, Index check_every) {
  constexpr std::array kTypes{DType::fp32, DType::bf16, DType::fp32};
  std::vector<Parameter> parameters;
  for (const DType dtype : kTypes) {
    const Index id = std::ssize(parameters);
    parameters.push_back(
        callers(std::to_string(id), random_values(kLong, id, dtype), dtype, dtype));
    if (lend && id < 2) parameters.back().grad = Lent{dtype};
  }
  ShardedAdamW optimizer(shared_world(), parameters,
                         {.bucket_size = 1, .check_every = check_every});
  std::vector<Tensor> lent;
  for (int step = 0; step < 5; ++step) {
    optimizer.zero_gradients();
    for (const Tensor& stale : lent) fill(stale, Values(kLong, kNan));
    for (ParamId id = 2; id >= 0; --id) {
      const bool is_lent = lend && id < 2;
      const Values gradient = small_integers(kLong, 100 * step + 10 * id + rank());
      if ((step + id) % 3 == 0 && (step < 3 || rank() == 0)) {
        if (!is_lent) optimizer.no_gradient(id);
      } else if (is_lent) {
        optimizer.lend_gradient(id, lent.emplace_back(tensor_of(gradient, kTypes[id])));
      } else {
        fill(optimizer.gradient(id), gradient);
      }
    }
    EXPECT_FALSE(optimizer.step().skipped());
  }
  std::vector<Values> state;
  for (ParamId id = 0; id < 3; ++id) {
    for (const Quantity quantity : {Quantity::master, Quantity::m, Quantity::v})
      state.push_back(state_of(optimizer, quantity, id));
  }
  return state;
}

TEST(Buffers, S17LentGradientsGiveTheBitsOfFixedOnesAndNeverGoStale) {
  const std::vector<Values> expected = train_with_gaps(false, 1);
  for (const Index check_every : {0, 1})
    EXPECT_TRUE(train_with_gaps(true, check_every) == expected);
}

TEST(Buffers, ALentGradientIsCheckedAndOnlyRead) {
  const std::vector<Parameter> parameters{{"w", tensor_of({1, 2}), Lent{}}, callers("fixed", {1})};
  EXPECT_THAT(
      [&] { ShardedAdamW(shared_world(), parameters, {.reduction = Reduction::allreduce}); },
      throws<OptionError>("the gradient of w is Lent"));
  ShardedAdamW optimizer(shared_world(), parameters);
  const Tensor gradient = tensor_of({3, 4});
  EXPECT_THAT([&] { optimizer.gradient(0); }, throws<UsageError>("is for lend_gradient()"));
  EXPECT_THAT([&] { optimizer.finish_gradient(0); }, throws<UsageError>("is for lend_gradient()"));
  EXPECT_THAT([&] { optimizer.lend_gradient(1, gradient); }, throws<UsageError>("is not Lent"));
  EXPECT_THAT([&] { optimizer.lend_gradient(0, tensor_of({3})); },
              throws<MismatchError>("must be fp32 [2], not fp32 [1]"));
  EXPECT_THAT([&] { optimizer.lend_gradient(0, tensor_of({3, 4}, DType::bf16)); },
              throws<MismatchError>("not bf16"));
  optimizer.zero_gradients();
  optimizer.lend_gradient(0, gradient);
  EXPECT_THAT([&] { optimizer.lend_gradient(0, tensor_of({0, 0})); },
              throws<UsageError>("used more than"));
  EXPECT_DOUBLE_EQ(optimizer.step().grad_norm(), 5);
  optimizer.zero_gradients();
  EXPECT_EQ(values_in(gradient), (Values{3, 4}));
}

TEST(Buffers, AnAdoptedWeightGivesItsChangedElementsToTheMasters) {
  ShardedAdamW optimizer(shared_world(), {callers("w", Values(kLong), DType::bf16)},
                         {.bucket_size = 1});
  Values masters(kLong, 1 + 0x1p-12);
  optimizer.write(Quantity::master, 0, floats(masters));
  Values weights(kLong, 1);
  weights.front() = masters.front() = weights.back() = masters.back() = 3;
  fill(optimizer.weight(0), weights);
  optimizer.adopt_weight(0);
  EXPECT_EQ(state_of(optimizer, Quantity::master, 0), masters);
  EXPECT_EQ(shared_world().broadcast(std::string(rank() + 3, rank() == 0 ? 'a' : 'b')), "aaa");
}

TEST(Buffers, S7TheFirstBadTensorIsNamedWhateverItsFormat) {
  ShardedAdamW optimizer(shared_world(), {callers("fine", {1}), callers("half", {1}, DType::fp16),
                                          callers("full", {1})});
  fill(optimizer.gradient(0), {1});
  const StepReport report = optimizer.step();
  EXPECT_EQ(report.skip_reason(), SkipReason::not_finite);
  EXPECT_EQ(report.bad_tensor(), "half");
}

TEST(Buffers, S16EmptyScalarAndManyTinyTensors) {
  constexpr Index kCount = 700;
  const Tensor weights = tensor_of(Values(kCount, 1));
  const Tensor gradients = tensor_of(Values(kCount, 2));
  std::vector<Parameter> parameters{{"empty", Tensor{.shape = {0, 3}}, Flat{{0, 3}}}};
  for (Index i = 0; i < kCount; ++i) {
    parameters.push_back({std::to_string(i), Tensor{matrix_view(weights).address_of(i)},
                          Tensor{matrix_view(gradients).address_of(i)}});
  }
  ShardedAdamW optimizer(shared_world(), parameters,
                         {.adamw = {.lr = 0.5, .weight_decay = 0}, .check_every = 0});
  EXPECT_NEAR(optimizer.step().grad_norm(), 2 * std::sqrt(kCount), 1e-9);
  EXPECT_TRUE(are_close(values_in(weights), Values(kCount, 0.5), 1e-6));
  EXPECT_EQ(optimizer.id_of("699"), kCount);
  EXPECT_FALSE(ShardedAdamW(shared_world(), {}).step().skipped());
}

TEST(Buffers, TheStateIsAsLargeAsTheManualSays) {
  const Index size = 6 * kBlockSize * ranks();
  const auto bytes_each = [&](Parameter parameter, const Options& options = {}) {
    parameter.name = "w";
    return static_cast<double>(
               ShardedAdamW(shared_world(), {parameter}, options).diagnostics().state_bytes) /
           static_cast<double>(size);
  };
  const double shard = 1.0 / ranks();
  const double sums = ranks() > 1 ? 4 * shard : 0;
  const Flat full{{size}};
  const Flat half{{size}, DType::bf16};
  EXPECT_DOUBLE_EQ(bytes_each({.value = full, .grad = full}), 8 + 8 * shard);
  EXPECT_DOUBLE_EQ(bytes_each({.value = half, .grad = full}), 6 + 12 * shard);
  EXPECT_DOUBLE_EQ(
      bytes_each({.value = half, .grad = half, .master = false}, {.adamw = {.amsgrad = true}}),
      4 + 12 * shard);
  EXPECT_DOUBLE_EQ(bytes_each({.value = half, .frozen = true}), 2);
  EXPECT_DOUBLE_EQ(bytes_each(callers("", Values(size))), 8 * shard + sums);
}

TEST(Reports, CanBeReadLateButNotForeverAndOutliveTheOptimizer) {
  std::vector<StepReport> reports;
  {
    ShardedAdamW optimizer(shared_world(), {callers("w", {1})}, {.check_every = 0});
    for (int step = 0; step <= 17; ++step) {
      fill(optimizer.gradient(0), {static_cast<double>(step)});
      reports.push_back(optimizer.step());
      EXPECT_FALSE(reports.front().skipped());
    }
  }
  EXPECT_EQ(reports[0].grad_norm(), 0);
  EXPECT_THAT([&] { reports[1].grad_norm(); }, throws<UsageError>("within 16 steps"));
  for (int step = 2; step <= 17; ++step) EXPECT_DOUBLE_EQ(reports[step].grad_norm(), step);
}

}  // namespace
}  // namespace lockstep::test
