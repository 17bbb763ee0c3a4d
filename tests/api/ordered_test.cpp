// Reduction::ordered: each element is the left-to-right sum of the micro-batches.

#include "api/support.hpp"

namespace lockstep::test {
namespace {

constexpr Index kElements = 3 * kBlockSize + 5;

/// With these a step leaves m the gradient itself.
Options ordered(Index micro_batches) {
  return {.adamw = {.beta1 = 0},
          .reduction = Reduction::ordered,
          .micro_batches = micro_batches,
          .bucket_size = 1};
}

Values term_of(Index micro_batch, DType dtype) {
  return random_values(kElements, micro_batch, dtype);
}

/// Micro-batch 1 has no gradient.
void check_sum(Index micro_batches, DType dtype, bool is_flat, const Options& options) {
  Parameter parameter = callers("w", Values(kElements), DType::fp32, dtype);
  if (is_flat) parameter.grad = Flat{{kElements}, dtype};
  ShardedAdamW optimizer(shared_world(), {parameter}, options);
  for (const Index first : {0, 100}) {
    for (Index index = rank(); index < micro_batches; index += ranks()) {
      const Tensor term =
          context().upload(floats(term_of(first + index, dtype)), {kElements}, dtype);
      delay(internals_of(context()).stream());
      internals_of(context()).stream().copy(optimizer.gradient(0).data, term.data,
                                            matrix_view(term).bytes());
      index == 1 ? optimizer.no_gradient(0) : optimizer.finish_gradient(0);
      optimizer.end_micro_batch();
    }
    EXPECT_FALSE(optimizer.step({.count = rank() == 0 ? 1 : 0}).skipped());

    std::vector<float> sum(kElements);
    for (Index index = 0; index < micro_batches; ++index) {
      const std::vector<float> term = floats(term_of(first + index, dtype));
      if (index != 1) std::ranges::transform(sum, term, sum.begin(), std::plus{});
    }
    EXPECT_TRUE(state_of(optimizer, Quantity::m, 0) == Values(sum.begin(), sum.end()));
  }
}

TEST(Ordered, AddsMicroBatchesLeftToRightInAnyMemoryAndType) {
  for (const Index micro_batches : {1, 7}) {
    for (const DType dtype : {DType::fp32, DType::bf16}) {
      for (const bool is_flat : {false, true}) {
        Options options = ordered(micro_batches);
        options.sharded = is_flat == (dtype == DType::fp32);
        check_sum(micro_batches, dtype, is_flat, options);
      }
    }
  }
}

TEST(Ordered, AveragesOverMicroBatchesAndLeavesATensorWithNoGradientAlone) {
  Options options = ordered(4);
  options.check_every = 1;
  ShardedAdamW optimizer(shared_world(),
                         {callers("w", {1}), callers("once", {1}), callers("never", {1})}, options);
  for (Index index = rank(); index < 4; index += ranks()) {
    fill(optimizer.gradient(0), {static_cast<double>(index)});
    index == 0 ? fill(optimizer.gradient(1), {8}) : optimizer.no_gradient(1);
    optimizer.no_gradient(2);
    optimizer.end_micro_batch();
  }
  optimizer.step();
  EXPECT_EQ(state_of(optimizer, Quantity::m, 0), Values{1.5});
  EXPECT_EQ(state_of(optimizer, Quantity::m, 1), Values{2});
  EXPECT_THAT(optimizer.update_counts(), testing::ElementsAre(1, 1, 0));

  // The last step's gradients do not count for this one.
  for (Index index = rank(); index < 4; index += ranks()) {
    for (const ParamId id : {1, 2}) optimizer.no_gradient(id);
    optimizer.end_micro_batch();
  }
  optimizer.step();
  EXPECT_THAT(optimizer.update_counts(), testing::ElementsAre(2, 1, 0));
}

TEST(Ordered, RefusesTooFewOrTooManyMicroBatchesAndASkipLetsTheOthersGoOn) {
  ShardedAdamW optimizer(shared_world(), {callers("w", {1})}, ordered(ranks()));
  EXPECT_THAT([&] { optimizer.step(); }, throws<UsageError>("must call end_micro_batch()"));
  if (rank() == 0) {
    EXPECT_EQ(optimizer.step({.skip = true}).skip_reason(), SkipReason::requested);
  } else {
    optimizer.end_micro_batch();
    EXPECT_THAT([&] { optimizer.end_micro_batch(); }, throws<UsageError>("no more of the step's"));
    EXPECT_THAT([&] { optimizer.finish_gradient(0); }, throws<UsageError>("no more of the step's"));
    EXPECT_EQ(optimizer.step().skip_reason(), SkipReason::requested);
  }
  EXPECT_THAT([] { ShardedAdamW(shared_world(), {}).end_micro_batch(); },
              throws<UsageError>("ordered"));
  EXPECT_THAT([] { ShardedAdamW(shared_world(), {}, ordered(0)); },
              throws<OptionError>("`micro_batches`"));
  EXPECT_THAT([] { ShardedAdamW(shared_world(), {}, {.micro_batches = 2}); },
              throws<OptionError>("`micro_batches`"));
}

}  // namespace
}  // namespace lockstep::test
