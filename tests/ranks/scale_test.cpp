// What stands in for whole models at scale: the check's sample, and the hash by blocks.

#include <gmock/gmock.h>

#include "checkpoint/state_hash.hpp"
#include "optim/rules/adamw.hpp"
#include "ranks/rig.hpp"

namespace lockstep::test {
namespace {

class SampledCheck : public testing::Test {
 protected:
  static Options options() {
    Options options = test_options();
    // About a fifth of what the whole would take.
    options.check_bytes = Index{2} * kBlockSize * ranks() * (2 * ranks() + 8);
    return options;
  }

  /// How many checks it takes to find the fault, and what it is told.
  std::pair<Index, std::string> first_alarm() {
    for (Index checks = 1; checks <= sample.period(); ++checks) {
      try {
        rig.step({random_values(size, rank()), random_values(size, 10 + rank()), {1, 2, 3}});
      } catch (const Error& error) {
        return {checks, error.what()};
      }
    }
    return {0, "(not caught)"};
  }

  const Index size = kBlockSize * ranks();
  Rig rig{{{"matrix", {size}}, {"other", {size}}, {"bias", {3}}}, options()};
  const CheckSample sample{rig.optimizer.layout(), options()};
};

TEST_F(SampledCheck, RaisesNoAlarmInAWholeRotation) {
  EXPECT_GT(sample.period(), 4);
  EXPECT_EQ(first_alarm().first, 0);
}

TEST_F(SampledCheck, FindsARanksDroppedGradientAtOnce) {
  rig.communicator.on_reduce_scatter = [&](TensorView data, Stream& stream) {
    if (rank() + 1 == ranks()) stream.zero(data.data, data.bytes());
    rig.communicator.real->reduce_scatter(data, stream);
  };
  EXPECT_THAT(first_alarm(), testing::Pair(1, testing::HasSubstr("the reduced gradient")));
}

TEST_F(SampledCheck, FindsAFaultInTheSmallestTensorAtOnce) {
  rig.ops.on_prepare_adamw = [&](const UpdatePlan& plan, UpdateCoefficients* coefficients,
                                 Stream& stream) {
    rig.ops.real.prepare_adamw(plan, coefficients, stream);
    rig.ops.store({2.0F, &coefficients[2].rest2}, stream);
  };
  EXPECT_THAT(first_alarm(), testing::Pair(1, testing::HasSubstr("v of bias")));
}

TEST_F(SampledCheck, FindsOneWrongElementWithinItsPeriod) {
  const ParamLayout& layout = rig.optimizer.layout();
  const Piece last = layout.pieces_of(1, 1).back();
  const TensorView m = rig.optimizer.settled_state().view(state_of(layout, 1)[1], last.elements);
  rig.ops.on_adamw = [&](const AdamWArgs& args, Stream& stream) {
    rig.ops.real.adamw(args, stream);
    if (rank() == last.owner) rig.ops.store({7.0F, m.as<float>()}, stream);
  };
  EXPECT_THAT(first_alarm().second,
              testing::HasSubstr(fmt::format("m of other, element {},", size - 1)));
}

TEST_F(SampledCheck, FindsAWrongNormFromAnyBlockAtOnce) {
  rig.ops.on_decide = [&](const DecideArgs& args, Stream& stream) {
    auto* stats = const_cast<BlockStats*>(args.stats);
    rig.ops.store({download(stream, stats, 1).front().sum_squares * 1.001, &stats->sum_squares},
                  stream);
    rig.ops.real.decide(args, stream);
  };
  EXPECT_THAT(first_alarm(), testing::Pair(1, testing::HasSubstr("the gradient norm")));
}

TEST(HashByBlocks, FollowsEveryElementAndNeitherRanksStageNorBuckets) {
  const auto hash_at = [](int stage, Index bucket_size, float last) {
    Rig rig({{"a", {3 * kBlockSize + 5}}, {"b", {kBlockSize}}},
            {.bucket_size = bucket_size, .zero = stage});
    std::vector<float> moments(kBlockSize, 1);
    moments.back() = last;
    write_whole(rig.optimizer.settled_state(), "v", 1, moments);
    return checkpoint::hash_by_blocks(rig.optimizer.settled_state(), std::array{0, 1});
  };
  const std::string hash = hash_at(1, 1, 1);
  on_first_ranks(1, [&](const World& alone) {
    const Runtime& lone = runtime_of(alone);
    const auto communicator = lone.make_communicator();
    const Format format{.rule = &adamw_rule()};
    StepEngine engine(lone.step_context(*communicator),
                      {{{"a", {3 * kBlockSize + 5}, format}, {"b", {kBlockSize}, format}}, 1, 1},
                      {});
    for (const ParamId id : {0, 1}) {
      const Values values = random_values(engine.layout().elements_of(id).size(), id);
      write_whole(engine.settled_state(), "master", id,
                  std::vector<float>(values.begin(), values.end()));
    }
    write_whole(engine.settled_state(), "v", 1, std::vector<float>(kBlockSize, 1));
    EXPECT_EQ(checkpoint::hash_by_blocks(engine.settled_state(), std::array{0, 1}), hash);
  });
  for (const int stage : {0, 1, 2, 3})
    EXPECT_EQ(hash_at(stage, stage % 2 == 0 ? 1 : 1 << 20, 1), hash);
  EXPECT_NE(hash_at(3, 1, 2), hash);
}

}  // namespace
}  // namespace lockstep::test
