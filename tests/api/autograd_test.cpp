// What a framework with its own autograd needs: gradients that are lent for a micro-batch, a limit
// for each step, and parameters that join later.

#include <algorithm>
#include <array>
#include <cmath>

#include "api/support.hpp"

namespace lockstep::test {
namespace {

constexpr Index kTensorLength = 2 * kBlockSize + 7;
constexpr ParamId kLentTensors = 12;

Values lent_term(Index micro_batch, ParamId id) {
  return small_integers(kTensorLength, 100 * micro_batch + id);
}

/// Spoils each gradient as soon as it is given back. Returns the most that were out at a time.
Index lend_micro_batch(ShardedAdamW& optimizer, Index micro_batch) {
  std::vector<Tensor> gradients(kLentTensors);
  for (ParamId id = 0; id < kLentTensors; ++id)
    gradients[id] = tensor_of(lent_term(micro_batch, id));
  Index out = 0;
  Index most = 0;
  for (ParamId id = kLentTensors - 1; id >= 0; --id) {
    optimizer.lend_gradient(id, gradients[id]);
    most = std::max(most, ++out);
    for (const ParamId back : optimizer.reclaim_gradients()) {
      fill(gradients[back], Values(kTensorLength, kNan));
      --out;
    }
  }
  optimizer.end_micro_batch();
  for (const Tensor& gradient : gradients) fill(gradient, Values(kTensorLength, kNan));
  return most;
}

void check_lent_rounds(const Options& options, double divisor) {
  std::vector<Parameter> parameters;
  for (ParamId id = 0; id < kLentTensors; ++id)
    parameters.push_back({std::to_string(id), tensor_of(Values(kTensorLength)), Lent{}});
  ShardedAdamW optimizer(shared_world(), parameters, options);
  for (int step = 0; step < 2; ++step) {  // The first is checked.
    Index most = 0;
    for (Index index = rank(); index < options.micro_batches; index += ranks())
      most = std::max(most, lend_micro_batch(optimizer, index));
    EXPECT_FALSE(optimizer.step().skipped());
    EXPECT_LE(most, step == 0 && options.zero != 2 ? kLentTensors : 6);
  }
  for (ParamId id = 0; id < kLentTensors; ++id) {
    Values mean(kTensorLength);
    for (Index index = 0; index < options.micro_batches; ++index)
      std::ranges::transform(mean, lent_term(index, id), mean.begin(),
                             [=](double sum, double term) { return sum + term / divisor; });
    EXPECT_THAT(state_of(optimizer, Quantity::m, id),
                testing::Pointwise(testing::DoubleNear(1e-5), mean));
  }
}

TEST(Autograd, LentGradientsComeBackDuringBackwardAndAreNotReadAgain) {
  if (!on_gpu() && !world().job().allows_threads()) GTEST_SKIP() << "needs overlap";
  for (const Reduction reduction : {Reduction::scatter, Reduction::ordered}) {
    Options options{.adamw = {.beta1 = 0},
                    .reduction = reduction,
                    .micro_batches = 5,
                    .bucket_size = 1,
                    .zero = 2};
    check_lent_rounds(options, 5);
    options.sum_micro_batches = true;
    options.zero = reduction == Reduction::ordered ? 1 : 2;
    check_lent_rounds(options, ranks());
  }
}

TEST(Autograd, AStepTakesALimitOfItsOwnIfAllRanksGiveIt) {
  ShardedAdamW optimizer(shared_world(), {callers("w", {0, 0})}, {.max_norm = 1, .check_every = 1});
  fill(optimizer.gradient(0), {3, 4});
  EXPECT_NEAR(optimizer.step({.max_norm = 2}).clip_factor(), 0.4, 1e-6);
  EXPECT_NEAR(optimizer.step().clip_factor(), 0.2, 1e-6);
  EXPECT_EQ(optimizer.step({.max_norm = 0}).clip_factor(), 1);
  EXPECT_EQ(optimizer.step({.max_norm = 1 + rank()}).skip_reason(),
            ranks() > 1 ? SkipReason::ranks_disagree : SkipReason::none);
  EXPECT_THAT([&] { optimizer.step({.max_norm = -1}); }, throws<OptionError>("`max_norm` must be"));
}

/// Parameter 0 has no gradient in the first two steps. With `joins_late`, it is frozen for those.
std::vector<Values> train_with_latecomer(bool joins_late, const Options& options) {
  std::vector<Parameter> parameters;
  for (const DType dtype : {DType::bf16, DType::bf16, DType::fp32, DType::bf16}) {
    const Index id = std::ssize(parameters);
    parameters.push_back(
        callers(std::to_string(id), random_values(3 * kTensorLength, id, dtype), dtype));
  }
  parameters[0].frozen = joins_late;
  ShardedAdamW optimizer(shared_world(), parameters, options);
  for (int step = 0; step < 4; ++step) {
    if (step == 2 && joins_late) {
      parameters[0].frozen = false;
      ShardedAdamW larger(shared_world(), parameters, options);
      larger.take_state(optimizer, std::array{0, 1, 2, 3});
      optimizer = std::move(larger);
    }
    if (step < 2) optimizer.no_gradient(0);
    for (ParamId id = step < 2 ? 1 : 0; id < 4; ++id)
      fill(optimizer.gradient(id), small_integers(3 * kTensorLength, 10 * step + id));
    EXPECT_FALSE(optimizer.step().skipped());
  }
  EXPECT_THAT(optimizer.update_counts(), testing::ElementsAre(2, 4, 4, 4));
  EXPECT_EQ(optimizer.step_count(), 4);
  std::vector<Values> state;
  for (ParamId id = 0; id < 4; ++id) {
    for (const Quantity quantity : {Quantity::master, Quantity::m, Quantity::v})
      state.push_back(state_of(optimizer, quantity, id));
  }
  return state;
}

TEST(Autograd, AParameterThatJoinsLateChangesNoBitOfTheOthersState) {
  for (const int zero : {0, 1, 2}) {
    const Options options{.bucket_size = 1, .zero = zero};
    EXPECT_TRUE(train_with_latecomer(true, options) == train_with_latecomer(false, options));
  }
}

TEST(Autograd, StateIsTakenOnlyFromItsLike) {
  ShardedAdamW earlier(shared_world(), {callers("w", {0, 0})});
  ShardedAdamW longer(shared_world(), {callers("w", {0, 0, 0})});
  EXPECT_THAT([&] { longer.take_state(earlier, std::array{0}); },
              throws<MismatchError>("differ in shape"));
  EXPECT_THAT([&] { longer.take_state(earlier, std::array{1}); },
              throws<MismatchError>("no parameter 1"));
  ShardedAdamW whole(shared_world(), {callers("w", {0, 0})}, {.zero = 0});
  EXPECT_THAT([&] { whole.take_state(earlier, std::array{0}); }, throws<OptionError>("`zero`"));
}

TEST(Autograd, EachRankReadsItsOwnReplicaOfUnshardedState) {
  ShardedAdamW whole(shared_world(), {callers("w", {0, 0})}, {.adamw = {.beta1 = 0}, .zero = 0});
  fill(whole.gradient(0), {3, 4});
  whole.step();
  if (rank() == ranks() - 1) {
    EXPECT_THAT(whole.read_replica(Quantity::m, 0), testing::ElementsAre(3, 4));
  }
  const ShardedAdamW sharded(shared_world(), {callers("w", {0, 0})});
  EXPECT_THAT([&] { sharded.read_replica(Quantity::m, 0); }, throws<StateError>("is sharded"));
}

}  // namespace
}  // namespace lockstep::test
