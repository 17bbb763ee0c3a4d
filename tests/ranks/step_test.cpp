// What the step computes. The rows S1 to S19 are listed in docs/development.md.

#include <gmock/gmock.h>

#include <cmath>
#include <limits>

#include "ranks/rig.hpp"
#include "support/files.hpp"

namespace lockstep::test {
namespace {

using testing::HasSubstr;

Values scaled(Values values, double factor) {
  for (double& value : values) value *= factor;
  return values;
}

/// AdamW as PyTorch documents it, on one whole tensor.
struct PlainAdamW {
  Values weights;
  Values m = Values(weights.size());
  Values v = Values(weights.size());
  int updates = 0;

  void update(const Values& gradient, const AdamW& o, bool decays) {
    ++updates;
    for (std::size_t i = 0; i < weights.size(); ++i) {
      m[i] = std::lerp(gradient[i], m[i], o.beta1);
      v[i] = std::lerp(gradient[i] * gradient[i], v[i], o.beta2);
      const double root = std::sqrt(v[i] / (1 - std::pow(o.beta2, updates)));
      if (decays) weights[i] *= 1 - o.lr * o.weight_decay;
      weights[i] -= o.lr * m[i] / (1 - std::pow(o.beta1, updates)) / (root + o.eps);
    }
  }

  void expect_equal_to(Rig& rig, ParamId id) const {
    EXPECT_TRUE(
        are_close(rig.state("m", id), m, 1e-6, 1e-6 * norm_of(m) / std::sqrt(m.size() + 1)));
    EXPECT_TRUE(are_close(rig.state("v", id), v, 2e-6));
    EXPECT_TRUE(are_close(rig.state("master", id), weights, 1e-6, 1e-7));
  }
};

void check_against_plain_adamw(Options options, const Setting& setting) {
  const std::vector<ParamSpec> tensors{
      {"a", {3, 4099}}, {"empty", {0}}, {"b", {5}, false}, {"c", {20'000}}};
  options.adamw = {.lr = 0.01, .weight_decay = 0.1};
  options.max_norm = 2;
  Rig rig(tensors, options, setting);
  std::vector<PlainAdamW> plain;
  for (ParamId id = 0; id < 4; ++id) plain.push_back({rig.state("master", id)});

  for (int step = 0; step < 2; ++step) {
    std::vector<Values> own;
    std::vector<Values> means;
    double sum_squares = 0;
    for (const ParamSpec& tensor : tensors) {
      const auto gradient_on = [&](int source) {
        return small_integers(tensor.size(), 100 * step + source);
      };
      own.push_back(gradient_on(rank()));
      Values& mean = means.emplace_back(tensor.size());
      for (int source = 0; source < ranks(); ++source) {
        std::ranges::transform(mean, gradient_on(source), mean.begin(), std::plus{});
      }
      mean = scaled(mean, 1.0 / ranks());
      sum_squares += std::pow(norm_of(mean), 2);
    }
    EXPECT_NEAR(rig.step(own).grad_norm, std::sqrt(sum_squares), 1e-9);
    for (ParamId id = 0; id < 4; ++id) {
      plain[id].update(scaled(means[id], 2 / (std::sqrt(sum_squares) + 1e-6)), options.adamw,
                       tensors[id].decay);
    }
  }
  for (ParamId id = 0; id < 4; ++id) {
    plain[id].expect_equal_to(rig, id);
    EXPECT_EQ(
        rig.weights(id),
        HostTensor(setting.weight_dtype, 1, tensors[id].size(), rig.state("master", id)).values());
  }
  EXPECT_EQ(rig.optimizer.reference_checks(), 2);
  EXPECT_EQ(rig.optimizer.storage().bytes(),
            Storage::bytes(rig.optimizer.layout(), at_stage_under_test(options)));
}

TEST(Step, EveryModeIsAdamW) {
  int variant = 0;
  for (const DType dtype : kAllDTypes) {
    for (const Reduction reduction : {Reduction::scatter, Reduction::allreduce}) {
      for (const bool sharded : {true, false}) {
        SCOPED_TRACE(++variant);
        Options options = test_options();
        options.reduction = reduction;
        options.sharded = sharded;
        for (const bool callers : {false, true}) {
          check_against_plain_adamw(options,
                                    {.weight_dtype = dtype,
                                     .gradient_dtype = variant % 4 < 2 ? DType::fp32 : dtype,
                                     .callers = callers,
                                     .transport = {.group_size = variant % 3}});
        }
      }
    }
  }
}

TEST(Step, S1TheNormReadsOnlyWhatARankOwns) {
  Rig rig({{"a", {40'000}}, {"b", {9'729}}}, test_options());
  Trial trial(*rig.backend.device, *rig.stream);
  const TensorView poison = trial.blank(DType::fp32, 1, kBlockSize);
  rig.communicator.on_reduce_scatter = [&](TensorView data, Stream& stream) {
    rig.communicator.real->reduce_scatter(data, stream);
    for (Index first = 0; first < data.size(); first += kBlockSize) {
      if (first / (data.size() / ranks()) != rank())
        stream.copy(data.address_of(first), poison.data, poison.bytes());
    }
  };
  for (int step = 0; step < 2; ++step) {
    EXPECT_DOUBLE_EQ(rig.step({Values(40'000, 3), Values(9'729, -3)}).grad_norm, 3 * 223);
  }
}

TEST(Step, S2ATiedTensorIsSummedAndUpdatedOnce) {
  Options options = test_options();
  options.adamw.weight_decay = 0.5;
  options.check_every = 0;  // So that a first use could start the reduction too early.
  Rig rig({{.name = "tied", .shape = {2}, .uses = 2}}, options);
  PlainAdamW plain{rig.weights(0)};
  rig.begin_micro_batch(MicroBatch::last);
  for (const Values& gradient : {Values{1, 6}, Values{2, -2}}) {
    rig.add_gradient(0, gradient);
    rig.finish_gradient(0);
  }
  EXPECT_THAT(rejection_of([&] { rig.gradient(0); }), HasSubstr("tied is used more than"));
  EXPECT_THROW(rig.finish_gradient(0), InputError);
  EXPECT_DOUBLE_EQ(rig.step().grad_norm, 5);
  plain.update({3, 4}, options.adamw, true);
  plain.expect_equal_to(rig, 0);
}

TEST(Step, S3TheLossScaleChangesNoBit) {
  std::vector<std::pair<double, std::string>> outcomes;
  for (const double scale : {1.0, 0x1p8, 0x1p16}) {
    Options options = test_options();
    options.max_norm = 1;
    options.loss_scaling.initial = scale;
    Rig rig({{"w", {9000}}}, options);
    const double norm = rig.step({scaled(random_values(9000, rank()), scale)}).grad_norm;
    outcomes.emplace_back(norm, rig.local_bits());
  }
  EXPECT_TRUE(outcomes[0] == outcomes[1] && outcomes[0] == outcomes[2]);
}

TEST(Step, S4ClippingLimitsTheNormInEveryDType) {
  for (const DType dtype : kAllDTypes) {
    for (const double limit : {0.25, 1.0, 4.0}) {
      for (const double norm : {0.1, 0.9, 1.1, 14.0}) {
        Options options = test_options();
        options.max_norm = limit;
        Rig rig({{"w", {4900}}}, options,
                {.weight_dtype = dtype, .first_weight = 1, .transport = {.group_size = 1}});
        EXPECT_NEAR(rig.step({Values(4900, norm / 70)}).grad_norm / norm, 1, 1e-6);
        EXPECT_NEAR(norm_of(rig.state("m", 0)) / 0.1 / std::min(norm, limit), 1, 2e-6);
      }
    }
  }
}

TEST(Step, S5TheNormNeitherOverflowsNorUnderflows) {
  for (const double element : {1e20, 1e-30, 3e37}) {
    Options options = test_options();
    options.max_norm = 1e-3;
    Rig rig({{"w", {100}}}, options);
    const StepResult result = rig.step({Values(100, element)});
    EXPECT_FALSE(result.skipped());
    EXPECT_NEAR(result.grad_norm / (10 * element), 1, 1e-6);
    EXPECT_NEAR(norm_of(rig.state("m", 0)) / 0.1 / std::min(10 * element, 1e-3), 1, 1e-6);
  }
}

TEST(Step, S6FiniteGradientsThatWouldOverflowAreSkipped) {
  const auto skip_of = [](const Values& gradient, double loss_scale, double max_norm) {
    Options options = test_options();
    options.loss_scaling.initial = loss_scale;
    options.max_norm = max_norm;
    Rig rig({{"fine", {3}}, {"huge", {2}}}, options);
    const std::string before = rig.local_bits();
    const StepResult result = rig.step({Values(3, 1), gradient});
    EXPECT_EQ(result.bad_tensor, 1);
    EXPECT_TRUE(rig.local_bits() == before);
    return result.skip;
  };
  if (ranks() > 1) {
    EXPECT_EQ(skip_of({0, 3e38}, 1, 1), SkipReason::not_finite);
  }
  EXPECT_EQ(skip_of({0, -1e36}, 0x1p-10, 1), SkipReason::too_large);
  EXPECT_EQ(skip_of({1e25, 0}, 1, 0), SkipReason::too_large);
}

TEST(Step, S6AGradientThatIsTooLargeAtAnyScaleLeavesTheScaleAlone) {
  Options options = test_options();
  options.loss_scaling = {.initial = 4, .dynamic = true};
  Rig rig({{"huge", {1}}}, options);
  EXPECT_EQ(rig.step({Values{1e25}}).skip, SkipReason::too_large);
  EXPECT_EQ(rig.counters().loss_scale, 4);
}

TEST(Step, S7AnyRanksNonFiniteValueAtAnyShardEdgeSkipsAll) {
  // Each rank owns one of these tensors.
  std::vector<ParamSpec> tensors;
  for (int owner = 0; owner < ranks(); ++owner)
    tensors.push_back({std::to_string(owner), {kBlockSize}});
  const std::vector<Values> clean(ranks(), Values(kBlockSize, 1));
  int trial = 0;
  for (const DType dtype : kAllDTypes) {
    Rig rig(tensors, {},
            {.weight_dtype = dtype, .gradient_dtype = dtype, .callers = dtype == DType::bf16});
    rig.step(clean);
    for (int place = 0; place < 2 * ranks() * ranks(); ++place) {
      const int source = place / 2 / ranks();
      const ParamId owner = place / 2 % ranks();
      const std::string before = rig.local_bits();
      for (const double bad : {kNan, kInf, -kInf}) {
        Values poisoned = clean[owner];
        if (rank() == source) (place % 2 == 0 ? poisoned.front() : poisoned.back()) = bad;
        std::vector<Values> last = clean;
        if (++trial % 2 == 0) {
          last[owner] = poisoned;
        } else {
          rig.begin_micro_batch(MicroBatch::more_follow);
          rig.add_gradient(owner, poisoned);
        }
        const StepResult result = rig.step(last);
        EXPECT_EQ(result.skip, SkipReason::not_finite);
        EXPECT_EQ(result.bad_tensor, owner);
      }
      EXPECT_TRUE(rig.local_bits() == before);
      EXPECT_NEAR(rig.step(clean).grad_norm, std::sqrt(kBlockSize * ranks()), 1e-9);
    }
  }
}

TEST(Step, S8ASkipLeavesNoTrace) {
  Options options = test_options();
  options.adamw.lr = 0.1;
  options.schedule = {.kind = ScheduleKind::cosine, .warmup = 3, .steps = 9};
  Rig with_skip({{"w", {9000}}}, options);
  Rig without({{"w", {9000}}}, options);
  for (const int seed : {rank(), 50 + rank()}) {
    EXPECT_EQ(with_skip.step({random_values(9000, seed)}).lr,
              without.step({random_values(9000, seed)}).lr);
    EXPECT_TRUE(with_skip.step({Values(9000, kNan)}).skipped());
  }
  EXPECT_TRUE(with_skip.local_bits() == without.local_bits());
  EXPECT_EQ(with_skip.counters().skips, 2);
}

TEST(Step, S9TheLossScaleStopsAtItsFloor) {
  Options options = test_options();
  options.loss_scaling = {.initial = 64, .dynamic = true, .floor = 2};
  Rig rig({{"w", {1}}}, options);
  for (int step = 0; step < 12; ++step) {
    const StepResult result = rig.step({{kNan}});
    EXPECT_EQ(result.loss_scale, std::max(2, 64 >> step));
    EXPECT_EQ(result.skips_in_a_row, step + 1);
  }
  EXPECT_EQ(rig.step({{1}}).skips_in_a_row, 0);
}

TEST(Step, S10TheLossScaleStopsAtItsCeiling) {
  Rig rig({{"w", {1}}},
          {.loss_scaling = {.initial = 0x1p16, .dynamic = true, .growth_interval = 1}});
  for (int step = 0; step < 300; ++step) {
    EXPECT_EQ(rig.step({{1}}).loss_scale, std::min(0x1p24, std::ldexp(1, 16 + step)));
  }
}

TEST(Step, TheLossScaleGrowsOnlyAfterAnUnbrokenInterval) {
  Options options = test_options();
  options.loss_scaling = {.initial = 8, .dynamic = true, .growth_interval = 2};
  Rig rig({{"w", {1}}}, options);
  Values scales;
  for (const double gradient : {1.0, kInf, 1.0, 1.0, 1.0})
    scales.push_back(rig.step({{gradient}}).loss_scale);
  EXPECT_EQ(scales, (Values{8, 8, 4, 4, 8}));
}

TEST(Step, S11MicroBatchesWeighByTheirValidTokens) {
  Options options = test_options();
  options.nominal_count = 512;
  options.tallies = 4;
  options.loss_scaling = {.initial = 1, .dynamic = true};
  Rig rig({{"w", {1}}}, options);
  // Each token of micro-batch i has the loss i + 1, and the gradient 10 times that.
  const auto step_on = [&](const Values& counts) {
    for (int index = rank(); index < 4; index += ranks()) {
      rig.begin_micro_batch(index + ranks() < 4 ? MicroBatch::more_follow : MicroBatch::last);
      rig.set_tally(index, {counts[index] * (index + 1), counts[index]});
      rig.add_gradient(0, {counts[index] * (index + 1) * 10 / 512});
      rig.finish_gradient(0);
    }
    return rig.step();
  };
  const double mean = (1 * 1 + 7 * 2 + 120 * 4) / 128.0;
  const StepResult result = step_on({1, 7, 0, 120});
  EXPECT_EQ(result.count, 128);
  EXPECT_DOUBLE_EQ(result.loss, mean);
  EXPECT_DOUBLE_EQ(result.grad_norm, 10 * mean);
  EXPECT_NEAR(rig.state("m", 0).front(), mean, 1e-6);

  const std::string before = rig.local_bits();
  EXPECT_EQ(step_on({0, 0, 0, 0}).skip, SkipReason::no_examples);
  EXPECT_TRUE(rig.local_bits() == before);
}

TEST(Step, S13DecayStopsAtTheEdgeOfEachTensor) {
  std::vector<ParamSpec> tensors;
  std::vector<Values> zeros;
  for (const Index size : {1, 3, 127, 129, 1000, 4097}) {
    tensors.push_back({std::to_string(size), {size}, tensors.size() % 2 == 0});
    zeros.emplace_back(size);
  }
  Options options = test_options();
  options.adamw = {.lr = 0.25, .weight_decay = 2};
  Rig rig(tensors, options);
  rig.step(zeros);
  for (ParamId id = 0; id < 6; ++id) {
    EXPECT_EQ(rig.weights(id),
              scaled(random_values(tensors[id].size(), id), id % 2 == 0 ? 0.5 : 1));
  }
}

TEST(Step, S15Bf16ContributionsAreSummedInFp32) {
  Rig rig({{"w", {1}}}, test_options(), {.weight_dtype = DType::bf16});
  for (int index = rank(); index < 8; index += ranks()) {
    rig.begin_micro_batch(MicroBatch::more_follow);
    const TensorView term = rig.upload(DType::bf16, {index == 0 ? 256.0 : 1.0});
    rig.backend.model_ops->sum_rows(term, rig.gradient(0), *rig.stream);
  }
  EXPECT_DOUBLE_EQ(rig.step().grad_norm * ranks(), 263);
}

TEST(Step, S16NoTensorsAndEmptyTensorsWork) {
  EXPECT_EQ(Rig({}, test_options()).step().grad_norm, 0);
  EXPECT_FALSE(Rig({{"empty", {0, 4}}}, test_options()).step({Values{}}).skipped());
}

TEST(Step, S17TensorsWithoutAGradient) {
  for (const int variant : {0, 1, 2, 3}) {
    Options options = test_options();
    options.adamw.weight_decay = 0.5;
    options.check_every = variant % 2;
    Rig rig({{"never", {5000}}, {"on one rank", {5000}}, {"every other step", {5000}}}, options,
            {.callers = variant >= 2});
    std::vector<PlainAdamW> plain{{rig.weights(0)}, {rig.weights(1)}, {rig.weights(2)}};
    for (int step = 0; step < 4; ++step) {
      const Values gradient = small_integers(5000, step);
      rig.begin_micro_batch(MicroBatch::last);
      if (step % 2 == 0) {
        rig.add_gradient(2, gradient);
        rig.finish_gradient(2);
        plain[2].update(gradient, options.adamw, true);
      }
      if (rank() == step % ranks()) {
        rig.add_gradient(1, scaled(gradient, ranks()));
        rig.finish_gradient(1);
      }
      plain[1].update(gradient, options.adamw, true);
      rig.step();
    }
    for (ParamId id = 0; id < 3; ++id) plain[id].expect_equal_to(rig, id);
    EXPECT_THAT(rig.optimizer.counts().update_counts(), testing::ElementsAre(0, 4, 2));
  }
}

TEST(Step, S19HugeUpdateCounts) {
  constexpr std::uint64_t kMost = std::numeric_limits<std::uint64_t>::max();
  Options options = test_options();
  options.adamw.lr = 0.125;
  Rig rig({{"w", {1}}}, options);
  const UpdateCoefficients* used = nullptr;
  rig.ops.on_adamw = [&](const AdamWArgs& args, Stream& stream) {
    used = args.coefficients;
    rig.ops.real.adamw(args, stream);
  };
  for (const std::uint64_t count : {std::uint64_t{1} << 40, kMost - 1}) {
    rig.optimizer.settled_state().counts().set_counts(count, {count});
    EXPECT_TRUE(rig.step({{kNan}}).skipped());
    EXPECT_FALSE(rig.step({{1}}).skipped());
    const UpdateCoefficients coefficients = download(*rig.stream, used, 1).front();
    EXPECT_EQ(coefficients.step_size, 0.125F);
    EXPECT_EQ(coefficients.v_correction, 1);
  }
  const std::string before = rig.local_bits();
  EXPECT_THAT([&] { rig.step({{1}}); },
              testing::ThrowsMessage<StepOverflowError>(HasSubstr("overflow")));
  EXPECT_TRUE(rig.local_bits() == before);
}

}  // namespace
}  // namespace lockstep::test
