// Faults planted between the optimizer and its back end, each of which the check must name.

#include <gmock/gmock.h>

#include <cmath>
#include <random>

#include "ranks/rig.hpp"

namespace lockstep::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

/// The faults are on the last rank, so that the check has to look beyond rank 0.
bool is_faulty() { return rank() + 1 == ranks(); }
std::string faulty_rank() { return fmt::format("on rank {} ", ranks() - 1); }

class PlantedFault : public testing::TestWithParam<DType> {
 protected:
  static Options options() {
    Options options = test_options();
    options.adamw = {.weight_decay = 0.1, .amsgrad = GetParam() != DType::fp32};
    options.max_norm = 1;
    options.loss_scaling = {.initial = 8, .dynamic = true};
    return options;
  }

  /// What all ranks are told of the fault.
  std::string verdict() {
    try {
      rig.step({random_values(size, rank()), random_values(size, 10 + rank())});
    } catch (const Error& error) {
      EXPECT_EQ(error.reach(), Reach::all_ranks);
      return error.what();
    }
    return "(not caught)";
  }

  /// On the host.
  struct Decision {
    UpdateCoefficients* coefficients;
    StepCounters* counters;
    StepResult* result;
  };

  /// Lets `edit` change what the faulty rank has decided.
  void after_decision(void (*edit)(const Decision&)) {
    rig.ops.on_decide = [this, edit](const DecideArgs& args, Stream& stream) {
      rig.ops.real.decide(args, stream);
      if (!is_faulty()) return;
      auto counters = download(stream, args.counters, 1);
      decided = download(stream, args.result, 1).front();
      StepResult result = decided;
      edit({std::vector<UpdateCoefficients>(args.tensor_count).data(), counters.data(), &result});
      stream.copy(args.counters, counters.data(), sizeof(StepCounters));
      stream.copy_now(args.result, &result, sizeof result);
    };
    rig.ops.on_prepare_adamw = [this, edit](const UpdatePlan& plan, UpdateCoefficients* to,
                                            Stream& stream) {
      rig.ops.real.prepare_adamw(plan, to, stream);
      if (!is_faulty()) return;
      auto coefficients = download(stream, to, plan.tensor_count);
      StepCounters unused;
      edit({coefficients.data(), &unused, &decided});
      stream.copy_now(to, coefficients.data(), bytes_of<UpdateCoefficients>(plan.tensor_count));
    };
  }

  StepResult decided;
  /// Each rank owns one block of each tensor.
  const Index size = kBlockSize * ranks();
  Rig rig{{{"matrix", {size}}, {"bias", {size}, false}}, options(), {.weight_dtype = GetParam()}};
};

TEST_P(PlantedFault, NoneIsFoundWhereThereIsNone) { EXPECT_EQ(verdict(), "(not caught)"); }

TEST_P(PlantedFault, ARanksGradientDropped) {
  rig.communicator.on_reduce_scatter = [&](TensorView data, Stream& stream) {
    if (is_faulty()) stream.zero(data.data, data.bytes());
    rig.communicator.real->reduce_scatter(data, stream);
  };
  EXPECT_THAT(verdict(),
              HasSubstr("step 1: the reduced gradient of matrix, element 0, on rank 0 "));
}

TEST_P(PlantedFault, ASumNotDivided) {
  if (ranks() == 1) GTEST_SKIP() << "there is nothing to divide by";
  rig.ops.on_decide = [&](DecideArgs args, Stream& stream) {
    args.terms = 1;
    rig.ops.real.decide(args, stream);
  };
  EXPECT_THAT(verdict(), HasSubstr("the gradient norm on rank 0 "));
}

TEST_P(PlantedFault, ClippingByTheSquaredNorm) {
  after_decision([](const Decision& args) {
    for (const int id : {0, 1})
      args.coefficients[id].clip /= static_cast<float>(args.result->grad_norm);
    args.result->clip_factor /= args.result->grad_norm;
  });
  EXPECT_THAT(verdict(), HasSubstr("the clip factor " + faulty_rank()));
}

TEST_P(PlantedFault, AClipFactorReportedButNotApplied) {
  after_decision([](const Decision& args) {
    args.coefficients[1].clip /= static_cast<float>(args.result->clip_factor);
  });
  EXPECT_THAT(verdict(), AllOf(HasSubstr("the first moment m of bias"), HasSubstr(faulty_rank())));
}

TEST_P(PlantedFault, DecayOnABias) {
  after_decision(
      [](const Decision& args) { args.coefficients[1].decay = args.coefficients[0].decay; });
  EXPECT_THAT(verdict(), HasSubstr(fmt::format("the master weight of bias, element {}, {}",
                                               size - kBlockSize, faulty_rank())));
}

TEST_P(PlantedFault, AWrongBiasCorrection) {
  EXPECT_EQ(verdict(), "(not caught)");
  after_decision([](const Decision& args) {  // That of the step before.
    args.coefficients[0].v_correction = static_cast<float>(1 / std::sqrt(1 - AdamW().beta2));
  });
  EXPECT_THAT(verdict(),
              AllOf(HasSubstr("step 2: the master weight of matrix"), HasSubstr(faulty_rank())));
}

TEST_P(PlantedFault, AWrongBeta2) {
  after_decision([](const Decision& args) { args.coefficients[0].rest2 *= 1.0001F; });
  EXPECT_THAT(verdict(), HasSubstr("the second moment v of matrix"));
}

TEST_P(PlantedFault, AShardNotGathered) {
  if (ranks() == 1) GTEST_SKIP() << "there is nothing to gather";
  const TensorView stale = rig.upload(GetParam(), Values(kBlockSize));
  rig.communicator.on_all_gather = [&](TensorView data, Stream& stream) {
    stream.copy(stale.data, data.data, stale.bytes());
    rig.communicator.real->all_gather(data, stream);
    if (is_faulty()) stream.copy(data.data, stale.data, stale.bytes());
  };
  EXPECT_THAT(verdict(),
              AllOf(HasSubstr("the gathered weight of matrix, element"), HasSubstr(faulty_rank())));
}

TEST_P(PlantedFault, TheLastElementNotUpdated) {
  std::vector<Block> blocks = rig.optimizer.layout().blocks();
  --blocks.back().length;
  const DeviceArray<Block> shortened(*rig.backend.device, *rig.stream, blocks);
  int updates = 0;
  rig.ops.on_adamw = [&](AdamWArgs args, Stream& stream) {
    // A lone rank updates both buckets at once.
    if (++updates == std::min(ranks(), 2) && is_faulty())
      args.blocks.table = shortened.data() + shortened.size() - args.blocks.count;
    rig.ops.real.adamw(args, stream);
  };
  EXPECT_THAT(verdict(),
              HasSubstr(fmt::format("m of bias, element {}, {}", size - 1, faulty_rank())));
}

TEST_P(PlantedFault, TheLargestVNotKept) {
  if (!options().adamw.amsgrad) GTEST_SKIP() << "needs AMSGrad";
  rig.ops.on_adamw = [&](AdamWArgs args, Stream& stream) {
    if (is_faulty()) args.v_max = {};
    rig.ops.real.adamw(args, stream);
  };
  EXPECT_THAT(verdict(), AllOf(HasSubstr("the largest v of matrix"), HasSubstr(faulty_rank())));
}

TEST_P(PlantedFault, OneRankSkips) {
  after_decision([](const Decision& args) { args.result->skip = SkipReason::not_finite; });
  EXPECT_THAT(verdict(), HasSubstr("the decision " + faulty_rank()));
}

TEST_P(PlantedFault, ALossScaleThatDrifts) {
  after_decision([](const Decision& args) { args.counters->loss_scale *= 2; });
  EXPECT_THAT(verdict(), HasSubstr("the next loss scale " + faulty_rank()));
}

INSTANTIATE_TEST_SUITE_P(Weights, PlantedFault, testing::Values(DType::fp32, DType::bf16),
                         [](const auto& test) { return std::string(name_of(test.param)); });

TEST(ReferenceCheck, NamesABlockLeftOutOnTheWayToOrFromTheCallersMemory) {
  if (ranks() == 1) GTEST_SKIP() << "a lone rank copies nothing";
  for (const bool outward : {true, false}) {
    Rig rig({{"w", {kBlockSize * ranks()}}}, test_options(), {.callers = true});
    rig.ops.on_copy_blocks = [&](CopyBlocksArgs args, Stream& stream) {
      const bool is_it = outward ? args.blocks.count == ranks() : args.to.by_tensor != nullptr;
      if (is_faulty() && is_it && args.blocks.count > 0) --args.blocks.count;
      rig.ops.real.copy_blocks(args, stream);
    };
    EXPECT_THAT([&] { rig.step({Values(kBlockSize * ranks(), 1)}); },
                testing::ThrowsMessage<Error>(
                    HasSubstr(outward ? "the reduced gradient of w" : "the gathered weight of w")));
  }
}

TEST(ReferenceCheck, NamesASumThatDidNotReachTheCallersGradient) {
  if (ranks() == 1) GTEST_SKIP() << "a lone rank copies nothing";
  Rig rig({{"w", {9}}}, {.reduction = Reduction::allreduce}, {.callers = true});
  rig.ops.on_copy_blocks = [&](const CopyBlocksArgs& args, Stream& stream) {
    const bool returns = args.to.by_tensor != nullptr && args.blocks.count > 0;
    if (!is_faulty() || !returns) rig.ops.real.copy_blocks(args, stream);
  };
  EXPECT_THAT([&] { rig.step({Values(9, 1)}); },
              testing::ThrowsMessage<Error>(HasSubstr("the returned gradient of w")));
}

TEST(ReferenceCheck, NamesASixteenBitSumThatIsOffByTwoLastPlaces) {
  Rig rig({{"w", {9}}}, test_options(), {.gradient_dtype = DType::bf16});
  rig.communicator.on_reduce_scatter = [&](TensorView data, Stream& stream) {
    rig.communicator.real->reduce_scatter(data, stream);
    rig.ops.divide(data, 0.988F, stream);
  };
  EXPECT_THAT([&] { rig.step({Values(9, 1)}); },
              testing::ThrowsMessage<Error>(HasSubstr("the reduced gradient of w")));
}

TEST(ReferenceCheck, NamesAnOrderedSumThatAddsEachRoundUpFirst) {
  if (ranks() == 1) GTEST_SKIP() << "a round has one term";
  Rig rig({{"w", {99}}}, {.reduction = Reduction::ordered, .micro_batches = Index{2} * ranks()});
  rig.ops.on_accumulate = [&](const AccumulateArgs& args, Stream& stream) {
    const TensorView round = rig.callers_memory.blank(DType::fp32, 1, args.sum.size());
    rig.ops.real.accumulate({args.terms, round, true}, stream);
    rig.ops.real.accumulate({round, args.sum, args.is_first}, stream);
  };
  for (const Index round : {0, 1}) {
    rig.ops.convert(rig.upload(DType::fp32, random_values(99, 10 * round + rank())),
                    rig.optimizer.gradients(0), *rig.stream);
    rig.optimizer.end_micro_batch();
  }
  EXPECT_THAT([&] { rig.optimizer.step(); },
              testing::ThrowsMessage<Error>(HasSubstr("the reduced gradient of w")));
}

TEST(ReferenceCheck, NamesAWrongWeightThatHasNoMaster) {
  Rig rig({{"w", {9}}}, {.adamw = {.lr = 0.25}},
          {.weight_dtype = DType::bf16, .first_weight = 1, .master = false});
  rig.ops.on_adamw = [&](const AdamWArgs& args, Stream& stream) {
    rig.ops.real.adamw(args, stream);
    rig.ops.divide(rig.optimizer.weights(0), 1.005F, stream);  // By one last place.
  };
  EXPECT_THAT([&] { rig.step({Values(9, 1)}); },
              testing::ThrowsMessage<Error>(HasSubstr("the master weight of w")));
}

TEST(ReferenceCheck, RunsOnTheFirstAppliedStepAndEveryNth) {
  Rig rig({{"w", {1}}}, {.check_every = 4});
  std::vector<Index> passed;
  for (const double gradient : {kNan, 1.0, 1.0, kNan, 1.0, 1.0, 1.0, 1.0}) {
    rig.step({{gradient}});
    passed.push_back(rig.optimizer.reference_checks());
  }
  EXPECT_THAT(passed, testing::ElementsAre(1, 2, 2, 3, 4, 4, 4, 5));
}

TEST(ReferenceCheck, RaisesNoFalseAlarmOnGradientsThatCancelOrSpanTheRange) {
  constexpr Index kSize = 3000;
  std::mt19937 engine(7);  // The same on all ranks.
  const auto pick = [&](const Values& choices) { return choices[engine() % choices.size()]; };
  for (int trial = 0; trial < 30; ++trial) {
    Options options = test_options();
    const DType dtype = kAllDTypes[trial % 3];
    options.adamw = {.lr = pick({0, 1e-8, 1e-3, 1}),
                     .beta1 = pick({0, 0.9, 0.999999}),
                     .beta2 = pick({0, 0.999, 1 - 1e-12}),
                     .eps = pick({1e-37, 1e-8, 10}),
                     .weight_decay = pick({0, 0.1, 1 + 1e-12}),
                     .amsgrad = pick({0, 1}) > 0,
                     .maximize = pick({0, 1}) > 0,
                     .eps_form = pick({0, 1}) > 0 ? EpsilonForm::folded : EpsilonForm::corrected};
    options.max_norm = pick({0, 1e-20, 1});
    options.loss_scaling.initial = pick({1e-3, 1, 3e4, 3e38});
    Rig rig({{"w", {kSize}}}, options,
            {.weight_dtype = dtype,
             .gradient_dtype = trial % 2 == 0 ? DType::fp32 : dtype,
             .callers = pick({0, 1}) > 0,
             .transport = {.group_size = 1},
             .master = pick({0, 1}) > 0});
    for (int step = 0; step < 4; ++step) {
      const double top = pick({-30, 0, 4, 18, 38});
      const double sign = (rank() + step) % 2 == 0 ? 1 : -1;
      Values gradient = random_values(kSize, trial);
      const Values noise = random_values(kSize, 100 * step + rank());
      for (Index i = 0; i < kSize; ++i) {
        gradient[i] = (sign * gradient[i] + 1e-6 * noise[i]) *
                      std::pow(10, top - static_cast<double>(i % 50)) / 4;
      }
      EXPECT_NO_THROW(rig.step({gradient})) << "trial " << trial << ", step " << step;
    }
  }
}

}  // namespace
}  // namespace lockstep::test
