// Every option against PyTorch, or against its formula where PyTorch lacks it.

#include <array>
#include <cmath>
#include <functional>

#include "api/support.hpp"

namespace lockstep::test {
namespace {

constexpr Index kSteps = 6;
constexpr Index kFixtureSize = 12;
/// The fixture's tensors are repeated, so that each has a part on several ranks.
constexpr Index kCopies = 400;
constexpr double kNormFactor = 20;
constexpr std::array kNames{"a", "b", "c"};

Values repeated(const Values& values, Index row = 0) {
  Values all;
  for (Index copy = 0; copy < kCopies; ++copy)
    std::copy_n(&values[row * kFixtureSize], kFixtureSize, std::back_inserter(all));
  return all;
}

struct Storage {
  const char* name;
  bool flat_values;
  bool flat_gradients;
  std::array<DType, 3> dtypes{};
  bool sharded = true;
};

void PrintTo(const Storage& storage, std::ostream* out) { *out << storage.name; }

class AgainstPyTorch : public testing::TestWithParam<Storage> {
 protected:
  AgainstPyTorch() {
    for (Index id = 0; id < 3; ++id) {
      const DType dtype = GetParam().dtypes[id];
      parameters.push_back(callers(kNames[id], repeated(from_pytorch("start"), id), dtype, dtype));
      if (GetParam().flat_values) parameters.back().value = Flat{{kCopies * kFixtureSize}, dtype};
      if (GetParam().flat_gradients) parameters.back().grad = Flat{{kCopies * kFixtureSize}};
    }
  }

  /// The ranks' gradients differ, and their mean is the fixture's.
  static void write_gradient(ShardedAdamW& optimizer, Index step, ParamId id, double scale) {
    Values gradient = repeated(from_pytorch("gradients"), 3 * step + id);
    const Values noise = small_integers(std::ssize(gradient), step, 2);
    for (std::size_t i = 0; i < gradient.size(); ++i)
      gradient[i] = scale * (gradient[i] + (2 * rank() + 1 - ranks()) * noise[i] / 32);
    fill(optimizer.gradient(id), gradient);
  }

  void check(const std::string& name, Options options) {
    options.max_norm *= kNormFactor;
    options.sharded = GetParam().sharded;
    options.bucket_size = 1;
    options.check_every = 3;
    ShardedAdamW optimizer(shared_world(), parameters, options);
    for (ParamId id = 0; GetParam().flat_values && id < 3; ++id)
      optimizer.write(Quantity::master, id, floats(repeated(from_pytorch("start"), id)));

    Values norms;
    Values rates;
    Values scales;
    for (Index step = 0; step < kSteps; ++step) {
      const double scale = gradient_scale.value_or(values_in(optimizer.loss_scale()).front());
      for (ParamId id = 0; id < 3; ++id) {
        if (!parameters[id].frozen) write_gradient(optimizer, step, id, scale);
      }
      before_step(optimizer, step);
      const StepReport report = optimizer.step({.gradient_scale = gradient_scale});
      norms.push_back(report.grad_norm() / kNormFactor);
      rates.push_back(report.lr());
      scales.push_back(report.loss_scale() / gradient_scale.value_or(1));
    }
    EXPECT_TRUE(are_close(norms, from_pytorch(name + "/norm"), 1e-6));
    EXPECT_TRUE(are_close(rates, from_pytorch(name + "/lr"), 1e-6));
    EXPECT_EQ(scales, from_pytorch(name + "/scale"));
    for (ParamId id = 0; id < 3; ++id) expect_state(optimizer, name, id);
  }

  static void expect_state(ShardedAdamW& optimizer, const std::string& name, ParamId id) {
    for (const auto& [quantity, word] : {std::pair{Quantity::master, "master"},
                                         {Quantity::m, "m"},
                                         {Quantity::v, "v"},
                                         {Quantity::v_max, "v_max"}}) {
      const std::string key = name + "/" + word + "/" + kNames[id];
      if (!pytorch_has(key)) continue;
      const double floor = quantity <= Quantity::m ? 3e-7 : 0;  // Where terms cancel.
      EXPECT_TRUE(
          are_close(state_of(optimizer, quantity, id), repeated(from_pytorch(key)), 3e-6, floor))
          << key;
    }
    const Values master = state_of(optimizer, Quantity::master, id);
    EXPECT_EQ(values_in(optimizer.weight(id)),
              HostTensor(GetParam().dtypes[id], 1, std::ssize(master), master).values());
  }

  Options with_groups() {
    parameters[1].group = "fast";
    parameters[2].group = "contrary";
    parameters[2].decay = false;
    return {.adamw = {.lr = 0.05, .beta1 = 0.8, .beta2 = 0.6, .weight_decay = 0.3},
            .groups = {{.name = "contrary", .eps = 0.1, .maximize = true},
                       {.name = "fast", .lr = 0.2, .beta1 = 0.5, .amsgrad = true}}};
  }

  std::vector<Parameter> parameters;
  std::optional<double> gradient_scale;
  std::function<void(ShardedAdamW&, Index)> before_step = [](ShardedAdamW& /*optimizer*/,
                                                             Index /*step*/) {};
};

TEST_P(AgainstPyTorch, Defaults) { check("defaults", {}); }
TEST_P(AgainstPyTorch, PlainAdam) { check("adam", {.adamw = {.lr = 0.1, .weight_decay = 0}}); }
TEST_P(AgainstPyTorch, AmsGrad) {
  check("amsgrad", {.adamw = {.lr = 0.1, .beta2 = 0.5, .amsgrad = true}});
}
TEST_P(AgainstPyTorch, Maximize) {
  check("maximize", {.adamw = {.lr = 0.1, .weight_decay = 0.5, .maximize = true}});
}
TEST_P(AgainstPyTorch, ZeroBetas) {
  check("zero betas", {.adamw = {.lr = 0.1, .beta1 = 0, .beta2 = 0, .eps = 0.01}});
}
TEST_P(AgainstPyTorch, Groups) { check("groups", with_groups()); }

TEST_P(AgainstPyTorch, ClippingUnderAGradientScaleOfTheCallers) {
  gradient_scale = 0.125;
  check("clipped", {.adamw = {.lr = 0.1, .eps = 0.1},
                    .max_norm = 2,
                    .loss_scaling = {.initial = 64, .dynamic = true, .growth_interval = 1}});
}

TEST_P(AgainstPyTorch, SettingsChangedInEveryStep) {
  before_step = [](ShardedAdamW& optimizer, Index step) {
    optimizer.set_lr(0.1 / static_cast<double>(step + 1));
    optimizer.set({.name = "fast", .beta1 = 0.1 * static_cast<double>(step)});
  };
  check("set", with_groups());
}

TEST_P(AgainstPyTorch, WarmUpAndCosine) {
  check("cosine",
        {.adamw = {.lr = 0.1, .weight_decay = 0.5},
         .schedule = {.kind = ScheduleKind::cosine, .warmup = 2, .steps = 6, .floor = 0.2}});
}

TEST_P(AgainstPyTorch, FrozenAndAbsentGradients) {
  parameters[2].frozen = true;
  parameters[2].grad = {};
  before_step = [](ShardedAdamW& optimizer, Index step) {
    if (step % 2 == 1) optimizer.no_gradient(1);
    EXPECT_THAT(optimizer.update_counts(), testing::ElementsAre(step, (step + 1) / 2, 0));
  };
  check("absent", {.adamw = {.lr = 0.1, .weight_decay = 0.5}, .max_norm = 2});
}

TEST_P(AgainstPyTorch, DynamicLossScaleWithAnOverflow) {
  before_step = [](ShardedAdamW& optimizer, Index step) {
    if (step == 2 && rank() + 1 == ranks())
      fill(optimizer.gradient(1), Values(kCopies * kFixtureSize, kInf));
    EXPECT_EQ(optimizer.step_count(), step > 2 ? step - 1 : step);
  };
  check("scaler", {.adamw = {.lr = 0.1},
                   .max_norm = 2,
                   .loss_scaling = {.initial = 256, .dynamic = true, .growth_interval = 2}});
}

TEST_P(AgainstPyTorch, Reset) {
  before_step = [](ShardedAdamW& optimizer, Index step) {
    if (step == 4) optimizer.reset();
    EXPECT_EQ(optimizer.step_count(), step % 4);
  };
  check("reset", {.adamw = {.lr = 0.1, .amsgrad = true}});
}

INSTANTIATE_TEST_SUITE_P(
    In, AgainstPyTorch,
    testing::Values(
        Storage{"CallersBuffers", false, false}, Storage{"FlatBuffers", true, true},
        Storage{"CallersMixedTypes", false, false, {DType::bf16, DType::fp32, DType::fp16}},
        Storage{
            "ReplicatedMixedTypes", false, true, {DType::fp32, DType::fp16, DType::bf16}, false}),
    testing::PrintToStringParamName());

TEST(AgainstTheFormula, EpsilonFoldedIntoTheRate) {
  const Index size = 2 * kBlockSize + 5;
  Values weights = random_values(size, 1);
  ShardedAdamW optimizer(
      shared_world(), {callers("w", weights)},
      {.adamw = {.lr = 0.1, .eps = 0.02, .weight_decay = 0, .eps_form = EpsilonForm::folded},
       .check_every = 1});
  Values m(size);
  Values v(size);
  for (int t = 1; t <= 4; ++t) {
    const Values g = small_integers(size, t);
    fill(optimizer.gradient(0), g);
    optimizer.step();
    // Kingma and Ba, at the end of section 2.
    const double rate = 0.1 * std::sqrt(1 - std::pow(0.999, t)) / (1 - std::pow(0.9, t));
    for (Index i = 0; i < size; ++i) {
      m[i] = 0.9 * m[i] + 0.1 * g[i];
      v[i] = 0.999 * v[i] + 0.001 * g[i] * g[i];
      weights[i] -= rate * m[i] / (std::sqrt(v[i]) + 0.02);
    }
  }
  EXPECT_TRUE(are_close(values_in(optimizer.weight(0)), weights, 1e-6, 3e-7));
}

TEST(AgainstTheFormula, LinearAndWsdSchedules) {
  const auto rates = [](ScheduleKind kind) {
    ShardedAdamW optimizer(shared_world(), {callers("w", {0})},
                           {.adamw = {.lr = 1, .weight_decay = 0},
                            .schedule = {.kind = kind, .warmup = 2, .steps = 12, .floor = 0.5}});
    // A constant gradient moves a weight by the rate.
    fill(optimizer.gradient(0), {1});
    Values moves;
    for (int step = 0; step < 14; ++step) {
      fill(optimizer.weight(0), {0});
      optimizer.step();
      moves.push_back(-values_in(optimizer.weight(0)).front());
    }
    return moves;
  };
  EXPECT_TRUE(are_close(rates(ScheduleKind::linear),
                        {0.5, 1, 1, 0.95, 0.9, 0.85, 0.8, 0.75, 0.7, 0.65, 0.6, 0.55, 0.5, 0.5},
                        3e-6));
  EXPECT_TRUE(are_close(rates(ScheduleKind::wsd),
                        {0.5, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.5}, 3e-6));
}

TEST(AgainstTheFormula, ADynamicLossScaleStartsAsPyTorchsDoes) {
  const ShardedAdamW optimizer(shared_world(), {}, {.loss_scaling = {.dynamic = true}});
  EXPECT_EQ(values_in(optimizer.loss_scale()), Values{65536});
}

TEST(AgainstTheFormula, SixteenBitWeightsWithoutAMasterAreRoundedInEveryStep) {
  for (const DType dtype : {DType::bf16, DType::fp16}) {
    const Index size = 2 * kBlockSize + 5;
    std::vector parameters{callers("with", Values(size, 1), dtype),
                           callers("without", Values(size, 1), dtype)};
    parameters[1].master = false;
    // A constant gradient moves a weight by the rate: first far, and then by less than a last
    // place.
    ShardedAdamW optimizer(shared_world(), parameters,
                           {.adamw = {.lr = 0.25, .weight_decay = 0}, .check_every = 1});
    for (int step = 0; step < 5; ++step) {
      for (const ParamId id : {0, 1}) fill(optimizer.gradient(id), Values(size, 1));
      optimizer.step();
      optimizer.set_lr(1e-4);
    }
    EXPECT_TRUE(are_close(state_of(optimizer, Quantity::master, 0), Values(size, 0.7496), 1e-6));
    EXPECT_EQ(state_of(optimizer, Quantity::master, 1), Values(size, 0.75));
    EXPECT_EQ(values_in(optimizer.weight(1)), Values(size, 0.75));
  }
}

TEST(AgainstTheFormula, S11CountsWeighTheRanks) {
  for (const double nominal : {1, 64}) {
    ShardedAdamW optimizer(shared_world(), {callers("w", {1})},
                           {.nominal_count = nominal, .check_every = 1});
    // Rank r has that many examples, each with the gradient r + 1.
    const auto count_of = [](int rank) { return std::array<Index, 3>{7, 0, 120}[rank % 3]; };
    double total = 0;
    double sum = 0;
    for (int other = 0; other < ranks(); ++other) {
      total += static_cast<double>(count_of(other));
      sum += static_cast<double>(count_of(other) * (other + 1));
    }
    fill(optimizer.gradient(0), {static_cast<double>(count_of(rank()) * (rank() + 1)) / nominal});
    const StepReport report = optimizer.step({.count = count_of(rank())});
    EXPECT_EQ(report.count(), total);
    EXPECT_DOUBLE_EQ(report.grad_norm(), sum / total);
    EXPECT_NEAR(state_of(optimizer, Quantity::m, 0).front(), 0.1 * sum / total, 1e-7);
    EXPECT_EQ(optimizer.step({.count = 0}).skip_reason(), SkipReason::no_examples);
  }
}

TEST(AgainstTheFormula, OneRanksRequestSkipsAllAndAdvancesNothing) {
  const Options options{.schedule = {.warmup = 10},
                        .loss_scaling = {.initial = 4, .dynamic = true, .growth_interval = 2},
                        .check_every = 1};
  ShardedAdamW with_skips(shared_world(), {callers("w", {1, 2})}, options);
  ShardedAdamW without(shared_world(), {callers("w", {1, 2})}, options);
  for (int step = 0; step < 3; ++step) {
    fill(with_skips.gradient(0), {step == 1 ? kNan : 9, 9});
    const StepReport skipped = with_skips.step({.skip = rank() == step % ranks()});
    EXPECT_EQ(skipped.skip_reason(), SkipReason::requested);
    EXPECT_EQ(skipped.bad_tensor(), "");
    for (const ShardedAdamW* optimizer : {&with_skips, &without})
      fill(optimizer->gradient(0), {3, -1.0 * step});
    const StepReport ours = with_skips.step();
    const StepReport plain = without.step();
    EXPECT_EQ(std::pair(ours.lr(), ours.loss_scale()), std::pair(plain.lr(), plain.loss_scale()));
  }
  EXPECT_EQ(with_skips.step_count(), 3);
  for (const Quantity quantity : {Quantity::master, Quantity::m, Quantity::v})
    EXPECT_EQ(state_of(with_skips, quantity, 0), state_of(without, quantity, 0));
}

TEST(AgainstTheFormula, ACallersScaleLeavesTheLossScaleAloneAndAResetRestoresIt) {
  ShardedAdamW optimizer(shared_world(), {callers("w", {1})},
                         {.loss_scaling = {.initial = 16, .dynamic = true}, .check_every = 1});
  EXPECT_EQ(optimizer.step({.gradient_scale = 2}).skip_reason(), SkipReason::not_finite);
  EXPECT_EQ(values_in(optimizer.loss_scale()), Values{16});
  EXPECT_EQ(optimizer.step().skips_in_a_row(), 2);
  EXPECT_EQ(values_in(optimizer.loss_scale()), Values{8});
  optimizer.reset();
  EXPECT_EQ(values_in(optimizer.loss_scale()), Values{16});
}

}  // namespace
}  // namespace lockstep::test
