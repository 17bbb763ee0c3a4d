// Spikes, audits, and checkpoints in the background.

#include <cmath>
#include <filesystem>
#include <thread>

#include "api/support.hpp"

namespace lockstep::test {
namespace {

using testing::DoubleNear;
using testing::ElementsAre;
using testing::IsEmpty;
using testing::Pair;

/// Four tensors, of which the first spans all ranks' shards.
class Spikes : public testing::Test {
 protected:
  static ShardedAdamW make(Options options) {
    options.bucket_size = 1;
    options.check_every = 33;
    return {shared_world(),
            {callers("a", Values(kSize)), callers("b", {0}), callers("c", {0}), callers("d", {0})},
            options};
  }

  /// `a` has the norm 1 or 3 in turn, times its factor, and the others 0.001 times theirs.
  StepReport step(ShardedAdamW& optimizer, const Values& factors = {1, 1, 1, 1}) {
    fill(optimizer.gradient(0), Values(kSize, factors[0] * (++steps % 2 == 0 ? 1 : 3) / 128));
    for (ParamId id = 1; id < 4; ++id) fill(optimizer.gradient(id), {1e-3 * factors[id]});
    return optimizer.step();
  }

  static constexpr Index kSize = Index{128} * 128;
  int steps = 0;
};

TEST_F(Spikes, AreSkippedOnceThereAre64NormsAndNameTheirTensors) {
  const SharedFolder folder;
  ShardedAdamW first = make({.skip_spikes = 4});
  for (int i = 0; i < 64; ++i) {
    EXPECT_FALSE(step(first).spike());
    if (i == 62) first.save(folder / "too few");
  }
  EXPECT_EQ(first.step({.skip = true}).skip_reason(), SkipReason::requested);
  first.save(folder / "enough");

  // The mean is 2, and the deviation sqrt(64 / 63). Step 66 is checked against the reference.
  ShardedAdamW resumed = make({.skip_spikes = 4});
  std::ignore = resumed.load(folder / "enough");
  const std::string before = resumed.state_hash();
  const StepReport report = step(resumed, {2.1, 1, 50, 7});
  EXPECT_EQ(report.skip_reason(), SkipReason::spike);
  const Spike spike = report.spike().value_or(Spike{});
  EXPECT_NEAR(spike.deviations, 4.3 / std::sqrt(64.0 / 63), 1e-3);
  EXPECT_THAT(spike.rises,
              ElementsAre(Pair("c", DoubleNear(50, 1e-3)), Pair("d", DoubleNear(7, 1e-3)),
                          Pair("a", DoubleNear(3, 0.2))));
  EXPECT_EQ(resumed.state_hash(), before);

  std::ignore = resumed.load(folder / "enough");
  EXPECT_FALSE(step(resumed, {6, 1, 1, 1}).spike());
  std::ignore = resumed.load(folder / "too few");
  EXPECT_FALSE(step(resumed, {1000, 1, 1, 1}).spike());
}

TEST_F(Spikes, ALastingRiseIsTakenUpAndValuesThatAreNotFiniteAreNot) {
  ShardedAdamW optimizer = make({.skip_spikes = 6});
  for (int i = 0; i < 70; ++i) step(optimizer);
  const StepReport overflow = step(optimizer, {1, kNan, kInf, 1});
  EXPECT_EQ(overflow.bad_tensor(), "b");
  EXPECT_EQ(overflow.last_bad_tensor(), "c");
  int skips = 0;
  for (int i = 0; i < 12; ++i) skips += step(optimizer, {100, 1, 1, 1}).skipped() ? 1 : 0;
  EXPECT_THAT(skips, testing::AllOf(testing::Ge(2), testing::Le(4)));
  EXPECT_FALSE(step(optimizer, {100, 1, 1, 1}).skipped());
}

TEST_F(Spikes, AreOnlyReportedByDefault) {
  ShardedAdamW optimizer = make({});
  for (int i = 0; i < 64; ++i) step(optimizer);
  const StepReport report = step(optimizer, {3, 1, 1, 1});
  EXPECT_TRUE(report.spike() && !report.skipped());
  EXPECT_THAT([] { make({.skip_spikes = -1}); }, throws<OptionError>("`skip_spikes`"));
}

void backward_to_audit(ShardedAdamW& optimizer, bool is_faulty) {
  for (ParamId id = 0; id < 4; ++id) optimizer.weight(id);
  for (ParamId id = 3; id >= 0; --id) {
    Values gradient = values_in(optimizer.weight(id));
    if (is_faulty && id == 3) gradient.back() *= 1 + 0x1p-23;
    fill(optimizer.gradient(id), gradient);
    optimizer.finish_gradient(id);
  }
}

TEST(Audit, NamesTheRankWithOneOtherBitAndLeavesNoTraceAtAnyStage) {
  constexpr Index kSize = 2 * kBlockSize + 3;
  for (const int stage : {0, 1, 2, 3}) {
    std::vector<Parameter> parameters;
    parameters.reserve(4);
    for (Index unit = 0; unit < 4; ++unit)
      parameters.push_back({.name = std::to_string(unit),
                            .value = Flat{{kSize}},
                            .grad = Flat{{kSize}, kAllDTypes[unit % 3]},
                            .unit = unit});
    std::vector<std::string> hashes;
    for (const bool audits : {false, true}) {
      ShardedAdamW optimizer(shared_world(), parameters,
                             {.bucket_size = 1, .check_every = 2, .zero = stage});
      optimizer.initialize([](ParamId id, Index /*first*/, std::span<float> values) {
        std::ranges::fill(values, 1 + id);
      });
      for (int step = 0; step < 2; ++step) {
        if (audits) {
          optimizer.begin_audit();
          backward_to_audit(optimizer, step == 0 && rank() + 1 == ranks());
          const std::vector<std::vector<int>> by_ranks{{}, {0, 1}, {ranks() - 1}};
          EXPECT_EQ(optimizer.end_audit(), by_ranks[step == 0 ? std::min(ranks(), 3) - 1 : 0]);
        }
        backward_to_audit(optimizer, false);
        if (stage >= 2) optimizer.end_micro_batch();
        optimizer.step();
      }
      hashes.push_back(optimizer.state_hash());
    }
    EXPECT_EQ(hashes[0], hashes[1]);
  }
}

TEST(Audit, RefusesCallsOutOfTurn) {
  ShardedAdamW optimizer(shared_world(), {callers("w", {1})});
  EXPECT_THAT([&] { std::ignore = optimizer.end_audit(); }, throws<UsageError>("begin_audit()"));
  optimizer.begin_audit();
  EXPECT_THAT([&] { optimizer.step(); }, throws<UsageError>("end_audit() must come first"));
  EXPECT_THAT(optimizer.end_audit(), IsEmpty());
}

TEST(BackgroundSave, HoldsTheStateOfItsMomentThoughTheOptimizerGoesOnAndEnds) {
  const SharedFolder folder;
  const Index size = Index{100'000} * ranks();
  const auto make = [&] {
    return ShardedAdamW(shared_world(),
                        {callers("a", random_values(size, 0), DType::bf16), callers("b", {1, 2})},
                        {.check_every = 0});
  };
  std::vector<std::string> hashes;
  {
    Checkpoints checkpoints(shared_world(), folder / "run", 1);
    checkpoints.set_keep_every(2);
    ShardedAdamW optimizer = make();
    fill(optimizer.gradient(0), random_values(size, 1));
    fill(optimizer.gradient(1), {3, 4});
    for (Index step = 1; step <= 5; ++step) {
      hashes.push_back(optimizer.state_hash());
      EXPECT_EQ(checkpoints.save_in_background(optimizer, step, "extra"),
                world().job().allows_threads());
      optimizer.step();
    }
  }
  world().barrier();
  ShardedAdamW optimizer = make();
  for (Index step = 1; step <= 5; ++step) {
    const std::string path = folder / fmt::format("run/step-{:08}", step);
    ASSERT_EQ(std::filesystem::exists(path), step != 1 && step != 3);
    if (step == 1 || step == 3) continue;
    EXPECT_EQ(optimizer.load(path).extra, "extra");
    EXPECT_EQ(optimizer.state_hash(), hashes[step - 1]);
  }
}

TEST(BackgroundSave, AFailureComesFromWaitOnAllRanksAndTheNextSaveWorks) {
  if (!world().job().allows_threads()) GTEST_SKIP() << "needs threads";
  const SharedFolder folder;
  Checkpoints checkpoints(shared_world(), folder / "run");
  const ShardedAdamW optimizer(shared_world(), {callers("w", {1})});
  if (rank() == 0) std::filesystem::create_directory(folder / "run/step-00000001");
  checkpoints.save_in_background(optimizer, 1);
  while (!checkpoints.has_failed()) std::this_thread::yield();
  EXPECT_THAT([&] { checkpoints.wait(); }, throws<Error>("no checkpoint of step 1"));
  checkpoints.save_in_background(optimizer, 2);
  checkpoints.wait();
  EXPECT_TRUE(std::filesystem::exists(folder / "run/step-00000002/manifest.json"));
}

}  // namespace

}  // namespace lockstep::test
