// Runs on 12 ranks, and trains on the first so many of them.

#include <gmock/gmock.h>

#include "lockstep/checkpoints.hpp"
#include "ranks/rig.hpp"
#include "train/state_export.hpp"
#include "train/trainer.hpp"

namespace lockstep::test {
namespace {

class SameBits : public testing::TestWithParam<DType> {
 protected:
  SameBits() {
    settings.data = {fixture("parity/text.txt")};
    settings.model = fixture("parity/start");
    settings.val_fraction = 0;
    settings.budget.steps = 7;
    settings.budget.warmup.steps = 2;
    settings.global_batch = 12;
    settings.micro_batch = 1;
    settings.clip = 0.25;
    settings.dtype = GetParam();
    settings.loss_scale = 256;
    settings.reduce = Reduction::ordered;
  }

  void SetUp() override {
    if (ranks() != 12) GTEST_SKIP() << "runs on 12 ranks";
  }

  /// Resumes from the folder if it can, and returns the hash at the end, on all ranks.
  std::string hash_on(int count, const WorldOptions& options = hardware()) {
    std::string hash;
    const auto train = [&](const World& some) {
      const TrainPlan plan = plan_training(settings, runtime_of(some), ignore);
      Trainer trainer(some, plan);
      Checkpoints checkpoints(some, folder / std::to_string(run));
      const std::optional<Resumed> resumed = checkpoints.resume(trainer.optimizer());
      resumed ? trainer.resume_from({resumed->step, std::stol(resumed->extra)})
              : trainer.start_afresh();
      const auto observe = [&](const StepRecord& record) {
        // The observer is a step late, so this makes step 3 overflow.
        if (record.step <= 2) set_loss_scale(trainer, some, record.step == 1 ? kInf : 256);
        EXPECT_EQ(record.report.skipped(), record.step == 3);
        EXPECT_TRUE(record.step == 3 || record.report.clip_factor() < 1);
      };
      const auto save = [&](const RunTotals& totals) {
        if (settings.stop_after)
          checkpoints.save(trainer.optimizer(), totals.steps, std::to_string(totals.sequences));
      };
      trainer.run(observe, {save, {}});
      hash = state_hash(trainer.optimizer(), plan);
    };
    on_first_ranks(count, train, options);
    if (!settings.stop_after) ++run;
    return world().broadcast(hash);
  }

  std::string hash_with_resume(int before, int after) {
    settings.stop_after = 4;
    hash_on(before);
    settings.stop_after.reset();
    return hash_on(after);
  }

  static void set_loss_scale(Trainer& trainer, const World& some, double scale) {
    Tensor writable = trainer.optimizer().loss_scale();
    writable.read_only = false;
    some.context().write(writable, std::array{static_cast<float>(scale)});
  }

  TrainSettings settings;
  const SharedFolder folder;
  int run = 0;
};

TEST_P(SameBits, OnAnyRanksThreadsBucketsAndTransportAndAcrossAResume) {
  const std::string alone = hash_on(1);
  for (const int count : {2, 3, 4, 5, 6, 12}) EXPECT_EQ(hash_on(count), alone) << count;
  EXPECT_EQ(hash_with_resume(4, 3), alone);
  settings.bucket_size = 1;
  EXPECT_EQ(hash_on(2, hardware(3, TransportChoice::messages)), alone);
  settings.zero = 0;
  settings.check_every = 0;
  EXPECT_EQ(hash_on(5), alone);
}

TEST_P(SameBits, AtEveryStageAndAcrossAResumeIntoAnother) {
  const std::string alone = hash_on(1);
  // Each type takes its share of the rank counts.
  for (int count = 1 + static_cast<int>(GetParam()); count <= 8; count += 3) {
    for (settings.zero = 0; settings.zero <= 3; ++settings.zero)
      EXPECT_EQ(hash_on(count), alone) << count << " ranks, stage " << settings.zero;
  }
  for (const auto& [before, after] : {std::pair(3, 0), {1, 2}, {2, 3}}) {
    settings.zero = before;
    settings.stop_after = 4;
    hash_on(3);
    settings.zero = after;
    settings.stop_after.reset();
    EXPECT_EQ(hash_on(2), alone) << before << " to " << after;
  }
}

TEST_P(SameBits, WithMuonAndMomentsInBf16) {
  settings.optimizer = Rule::muon;
  const std::string with_fp32_moments = hash_on(1);
  EXPECT_EQ(hash_on(5), with_fp32_moments);
  settings.moment_dtype = DType::bf16;
  const std::string alone = hash_on(1);
  EXPECT_NE(alone, with_fp32_moments);
  for (settings.zero = 0; settings.zero <= 3; ++settings.zero) {
    const int count = std::array{2, 3, 7, 12}[(settings.zero + static_cast<int>(GetParam())) % 4];
    EXPECT_EQ(hash_on(count), alone) << count << " ranks, stage " << settings.zero;
  }
  settings.zero = 1;
  EXPECT_EQ(hash_with_resume(4, 3), alone);
  EXPECT_EQ(hash_on(2, hardware(3, TransportChoice::messages)), alone);
}

TEST_P(SameBits, TheDefaultReductionHasThemOnlyAtOneRankCount) {
  settings.reduce = Reduction::scatter;
  const std::string on_four = hash_on(4);
  EXPECT_EQ(hash_with_resume(4, 4), on_four);
  EXPECT_NE(hash_on(3), on_four);
}

INSTANTIATE_TEST_SUITE_P(In, SameBits, testing::ValuesIn(kAllDTypes),
                         [](const auto& test) { return std::string(name_of(test.param)); });

}  // namespace
}  // namespace lockstep::test
