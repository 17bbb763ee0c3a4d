#include "optim/rules/muon.hpp"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>

#include "optim/layout/lay_out.hpp"
#include "optim/rules/muon_trace.hpp"
#include "optim/verify/sample_sender.hpp"
#include "ranks/allocation_counter.hpp"
#include "ranks/rig.hpp"

namespace lockstep::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

Setting muon_setting(DType weights, DType momentum = DType::fp32) {
  return {.weight_dtype = weights,
          .first_weight = 0,
          .rule = &muon_rule(weights == DType::fp32 ? weights : DType::bf16, momentum)};
}

/// Waves of one batch, so that even these models have several in flight.
Setting in_small_waves(Setting setting) {
  setting.sizes = WorkSizes{.bucket_elements = 1, .matrix_batch_elements = 2000};
  return setting;
}

std::vector<Values> random_gradients(const std::vector<ParamSpec>& tensors, Index seed) {
  std::vector<Values> gradients;
  gradients.reserve(tensors.size());
  for (const ParamSpec& tensor : tensors)
    gradients.push_back(
        random_values(tensor.size(), 1000 * seed + 10 * std::ssize(gradients) + rank()));
  return gradients;
}

std::vector<ParamSpec> many_matrices() {
  std::vector<ParamSpec> tensors{{"empty", {0, 3}}};
  for (int layer = 0; layer < 4; ++layer) {
    for (const Shape& shape : {Shape{9, 601}, Shape{25, 31}, Shape{500, 11}, Shape{3, 3}})
      tensors.push_back({fmt::format("w{}", tensors.size()), shape});
  }
  return tensors;
}

TEST(Muon, PassesItsCheckInWavesWithSkipsAndMissingGradients) {
  const std::vector<ParamSpec> tensors = many_matrices();
  for (const int variant : {0, 1, 2}) {
    Options options = test_options();
    options.max_norm = 1;
    options.sharded = variant != 1;
    Setting setting =
        in_small_waves(muon_setting(kAllDTypes[variant], variant == 1 ? DType::bf16 : DType::fp32));
    setting.callers = variant == 2;
    Rig rig(tensors, options, setting);
    rig.step(random_gradients(tensors, 1));

    const std::string before = rig.local_bits();
    std::vector<Values> overflowing = random_gradients(tensors, 2);
    overflowing[3][0] = kInf;
    EXPECT_TRUE(rig.step(overflowing).skipped());
    EXPECT_EQ(rig.local_bits(), before);

    const Values untouched = rig.weights(2);
    rig.add_gradient(1, random_values(tensors[1].size(), rank()));
    EXPECT_FALSE(rig.step().skipped());
    EXPECT_EQ(rig.weights(2), untouched);
    EXPECT_EQ(rig.optimizer.reference_checks(), 3);
  }
}

TEST(Muon, MatricesOfOneRowOfRankOneAndOfZerosStayFinite) {
  // The last is large enough for probes, and all of its roundings go one way.
  const std::vector<ParamSpec> tensors{{"row", {1, 50}},
                                       {"column", {50, 1}},
                                       {"zeros", {8, 20}},
                                       {"tiny", {4, 4}},
                                       {"rank one", {24, 2000}}};
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    Rig rig(tensors, test_options(), muon_setting(dtype));
    rig.step(
        {Values(50, 3), Values(50, -0x1p80), Values(160), Values(16, 1e-38), Values(48000, 0.1)});
    // One singular value, of 1, which five iterations take to 0.6965.
    const double move = 1e-3 * 0.2 * 0.6965;
    const double slack = dtype == DType::fp32 ? 1e-3 : 0.1;
    EXPECT_TRUE(are_close(rig.state("master", 0), Values(50, -move), slack));
    EXPECT_TRUE(are_close(rig.state("master", 1), Values(50, move), slack));
    EXPECT_EQ(rig.state("master", 2), Values(160));
    EXPECT_LT(norm_of(rig.state("master", 3)), 1e-30);
    EXPECT_TRUE(are_close(rig.state("master", 4), Values(48000, -move / std::sqrt(24)), slack));
  }
}

TEST(Muon, ASteadyStepAllocatesNothing) {
  if (allocations == 0 || on_gpu()) GTEST_SKIP() << "allocations cannot be counted here";
  Rig rig(many_matrices(), {.bucket_size = 1}, in_small_waves(muon_setting(DType::bf16)));
  long before = 0;
  for (int step = 0; step < 5; ++step) {
    if (step == 2) before = allocations;
    rig.ops.convert(rig.weight(1), rig.gradient(1).view, *rig.stream);
    rig.step();
  }
  EXPECT_EQ(allocations - before, 0);
}

/// By the type of the iterations, and whether the matrices are too large to be worked out whole.
class MuonPlantedFault : public testing::TestWithParam<std::tuple<DType, bool>> {
 protected:
  void SetUp() override {
    if (ranks() > 3) GTEST_SKIP() << "runs on up to three ranks";
  }

  std::string verdict() {
    try {
      rig.step(random_gradients(tensors, 0));
    } catch (const Error& error) {
      EXPECT_EQ(error.reach(), Reach::all_ranks);
      return error.what();
    }
    return "(not caught)";
  }

  /// Lets `edit` change the first result that this rank writes in an iteration of that number.
  template <class Edit>
  void after_iteration(int number, const Edit& edit) {
    rig.ops.on_newton_schulz = [this, number, edit](const NewtonSchulzArgs& args, Stream& stream) {
      rig.ops.real.newton_schulz(args, stream);
      if (++calls != number) return;
      Values values = rig.read(args.next[0]);
      edit(values);
      stream.copy_now(args.next.first.data, encode(values, args.next.first.dtype).data(),
                      args.next.first.bytes());
    };
  }

  const Index cols = std::get<1>(GetParam()) ? 700 : 200;
  const std::vector<ParamSpec> tensors{{"wide", {40, cols}}, {"tall", {cols, 40}}};
  Rig rig{tensors, test_options(), muon_setting(std::get<0>(GetParam()))};
  int calls = 0;
};

TEST_P(MuonPlantedFault, NoneRaisesNoAlarm) { EXPECT_EQ(verdict(), "(not caught)"); }

TEST_P(MuonPlantedFault, SlicesOrthogonalizedInPlaceOfTheirMatrix) {
  rig.ops.on_newton_schulz = [&](const NewtonSchulzArgs& whole, Stream& stream) {
    rig.ops.real.newton_schulz(whole, stream);
    // The Gram matrix and its polynomial stay those of the whole, so only the result can tell.
    NewtonSchulzArgs halves = whole;
    for (MatrixBatch* batch : {&halves.x, &halves.next})
      *batch = {batch->first.row_range({0, batch->first.rows / 2}), 2};
    const Index edge = std::min(halves.x.first.rows, halves.x.first.cols);
    for (MatrixBatch* batch : {&halves.gram, &halves.polynomial, &halves.sums})
      *batch = {{rig.callers_memory.blank(batch->first.dtype, 2 * edge, edge).data,
                 batch->first.dtype, edge, edge},
                2};
    rig.ops.real.newton_schulz(halves, stream);
  };
  EXPECT_THAT(verdict(), AllOf(HasSubstr("orthogonalization of wide on rank 0"),
                               HasSubstr("the result is off")));
}

TEST_P(MuonPlantedFault, ASlicesNorm) {
  rig.ops.on_normalize = [&](NormalizeArgs args, Stream& stream) {
    for (MatrixBatch* batch : {&args.from, &args.to})
      *batch = {batch->first.row_range({0, batch->first.rows / 2}), 2};
    rig.ops.real.normalize(args, stream);
  };
  EXPECT_THAT(verdict(), HasSubstr("once normalized"));
}

TEST_P(MuonPlantedFault, OneElementOfOneIteration) {
  after_iteration(4, [](Values& x) { x[123] += 0.25; });
  EXPECT_THAT(verdict(), HasSubstr("iteration 4: the result is off"));
}

TEST_P(MuonPlantedFault, AResultAFewPercentTooLarge) {
  after_iteration(5, [](Values& x) {
    std::ranges::transform(x, x.begin(), [](double value) { return 1.03 * value; });
  });
  EXPECT_THAT(verdict(), HasSubstr("iteration 5: the result is off"));
}

TEST_P(MuonPlantedFault, AWrongScale) {
  rig.ops.on_muon_update = [&](MuonUpdateArgs args, Stream& stream) {
    if (args.tensor == 1) ++args.rows;
    rig.ops.real.muon_update(args, stream);
  };
  EXPECT_THAT(verdict(), HasSubstr("the master weight of tall"));
}

TEST_P(MuonPlantedFault, ADirectionThatNeverArrives) {
  rig.ops.on_muon_momentum = [&](const MuonMomentumArgs& args, Stream& stream) {
    rig.ops.real.muon_momentum(args, stream);
    if (args.tensor == 1) stream.zero(args.direction.data, args.direction.bytes());
  };
  EXPECT_THAT(verdict(), HasSubstr("the direction of tall"));
}

TEST_P(MuonPlantedFault, AMatrixThatItsOwnerLeavesAlone) {
  rig.ops.on_newton_schulz = [&](const NewtonSchulzArgs& args, Stream& stream) {
    if (!args.is_tall()) rig.ops.real.newton_schulz(args, stream);
  };
  EXPECT_THAT(verdict(), HasSubstr("orthogonalization of tall"));
}

INSTANTIATE_TEST_SUITE_P(In, MuonPlantedFault,
                         testing::Combine(testing::Values(DType::fp32, DType::bf16),
                                          testing::Bool()));

TEST(Muon, TheCheckNamesAMatrixThatNoRankTook) {
  const Setting setting = muon_setting(DType::fp32);
  const Rig rig({{"w", {4, 4}}}, test_options(), setting);
  const MuonPlan plan(rig.optimizer.layout(), *setting.rule, 1);
  MuonTrace trace(rig.optimizer.context(), rig.optimizer.layout(), plan, DType::fp32, {});
  SampleSender sender(rig.optimizer.context());
  EXPECT_EQ(trace.verify(sender), "no rank orthogonalized w");
}

TEST(Muon, UnderASmallBudgetTheMatricesTakeTurnsInTheCheck) {
  if (ranks() > 2) GTEST_SKIP() << "runs on one and two ranks";
  const std::vector<ParamSpec> tensors{
      {"a", {9, 30}}, {"b", {8, 30}}, {"c", {7, 30}}, {"d", {6, 30}}};
  Options options = test_options();
  options.check_bytes = 4000;
  for (Index faulty = 6; faulty <= 9; ++faulty) {
    Rig rig(tensors, options, muon_setting(DType::fp32));
    rig.ops.on_newton_schulz = [&](const NewtonSchulzArgs& args, Stream& stream) {
      rig.ops.real.newton_schulz(args, stream);
      if (args.x.first.rows == faulty) stream.zero(args.next.first.data, 64);
    };
    const auto train = [&] {
      for (int step = 0; step < 4 / ranks(); ++step) rig.step(random_gradients(tensors, step));
    };
    EXPECT_THAT(train, testing::ThrowsMessage<Error>(
                           HasSubstr("orthogonalization of " + tensors[9 - faulty].name)));
  }
}

TEST(Muon, Llama70bIsDealtEvenlyAndInLittleMemory) {
  if (ranks() > 1) GTEST_SKIP() << "needs no other rank";
  const UpdateRule& rule = muon_rule(DType::bf16, DType::fp32);
  std::vector<TensorPlan> tensors;
  for (Index layer = 0; layer < 80; ++layer) {
    for (const Shape& shape :
         {Shape{8192, 8192}, Shape{1024, 8192}, Shape{1024, 8192}, Shape{8192, 8192},
          Shape{28672, 8192}, Shape{28672, 8192}, Shape{8192, 28672}})
      tensors.push_back({.name = "w", .shape = shape, .format = {.rule = &rule}, .unit = layer});
  }
  for (const int count : {7, 64, 4096}) {
    const Options options{.zero = 3};
    const ParamLayout layout = lay_out(tensors, options, count, gpu_work_sizes());
    const MuonPlan plan(layout, rule, 3);
    Values loads(count);
    std::vector<int> times_taken(tensors.size());
    double mean = 0;
    for (const std::vector<MuonBatch>& wave : plan.waves()) {
      for (const MuonBatch& batch : wave) {
        loads[batch.owner] += batch.cost();
        mean += batch.cost() / count;
        for (const ParamId id : batch.tensors) ++times_taken[id];
      }
    }
    EXPECT_THAT(times_taken, testing::Each(1));
    EXPECT_LE(std::ranges::max(loads), std::max(1.08 * mean, plan.waves()[0][0].cost()));
    EXPECT_LT(rule.staging_bytes(layout, options), Index{count == 4096 ? 2 : 6} << 30) << count;
  }
}

}  // namespace

}  // namespace lockstep::test
