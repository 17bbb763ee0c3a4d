// Each fault has its type of error, reaches all ranks, and changes nothing.

#include <functional>
#include <limits>

#include "api/support.hpp"

namespace lockstep::test {
namespace {

bool is_last_rank() { return rank() + 1 == ranks(); }

class Refusal : public testing::Test {
 protected:
  /// With the fault on the last rank alone.
  template <class Kind>
  void expect(const std::string& words,
              const std::function<void(std::vector<Parameter>&, Options&)>& spoil) {
    SCOPED_TRACE(words);
    std::vector<Parameter> parameters = sound;
    Options options;
    if (is_last_rank()) spoil(parameters, options);
    EXPECT_THAT([&] { ShardedAdamW(shared_world(), parameters, options); },
                testing::AllOf(throws<Kind>(words), testing::Throws<Error>(testing::Property(
                                                        &Error::reach, Reach::all_ranks))));
    EXPECT_EQ(values_in(std::get<Tensor>(sound[0].value)), Values(6, rank()));
  }

  void expect_option(const std::string& name, const Options& faulty) {
    expect<OptionError>("`" + name + "`",
                        [&](auto& /*parameters*/, Options& options) { options = faulty; });
    EXPECT_THAT([&] { ShardedAdamW(shared_world(), sound, faulty); },
                testing::Throws<OptionError>(testing::Property(&OptionError::option, name)));
  }

  template <class Kind = TensorError>
  void expect_value(const std::string& words, const std::function<void(Tensor&)>& spoil) {
    expect<Kind>(words, [&](auto& parameters, Options& /*options*/) {
      spoil(std::get<Tensor>(parameters[0].value));
    });
  }

  void expect_disagreement(const std::string& words,
                           const std::function<void(std::vector<Parameter>&, Options&)>& change) {
    expect<MismatchError>(words, change);
  }

  const std::vector<Parameter> sound{callers("w", Values(6, rank())), callers("b", {1})};
};

TEST_F(Refusal, OptionsByName) {
  for (const double bad : {-1.0, kNan, kInf, 1e39}) {
    expect_option("lr", {.adamw = {.lr = bad}});
    expect_option("weight_decay", {.adamw = {.weight_decay = bad}});
    expect_option("beta1", {.adamw = {.beta1 = bad}});
    expect_option("eps", {.groups = {{.name = "g", .eps = bad}}});
    expect_option("max_norm", {.max_norm = bad});
    expect_option("loss_scaling.initial", {.loss_scaling = {.initial = bad}});
    expect_option("schedule.floor", {.schedule = {.floor = bad}});
    expect_option("nominal_count", {.nominal_count = bad});
  }
  expect_option("weight_decay", {.adamw = {.lr = 1e20, .weight_decay = 1e20}});
  expect_option("beta2", {.adamw = {.beta2 = 1}});
  expect_option("eps", {.adamw = {.eps = 0}});
  expect_option("schedule.steps", {.schedule = {.kind = ScheduleKind::linear}});
  expect_option("loss_scaling.growth_interval",
                {.loss_scaling = {.dynamic = true, .growth_interval = 0}});
  expect_option("groups", {.groups = {{.name = "g"}, {.name = "g"}}});
  expect_option("bucket_size", {.bucket_size = 0});
  expect_option("tallies", {.tallies = -1});
  expect<OptionError>("none named head, which b asks for",
                      [](auto& parameters, auto& /*options*/) { parameters[1].group = "head"; });
}

TEST_F(Refusal, Tensors) {
  expect_value("the value of w is null", [](Tensor& t) { t.data = nullptr; });
  expect_value("undersized", [](Tensor& t) { t.capacity = 5; });
  expect_value("undersized", [](Tensor& t) { t.data = matrix_view(t).address_of(1); });
  expect_value("misaligned for fp32", [](Tensor& t) { t.data = static_cast<char*>(t.data) + 2; });
  expect_value("not dense", [](Tensor& t) { t.strides = {2}; });
  expect_value("not dense", [](Tensor& t) { t = {t.data, t.dtype, {2, 3}, {1, 2}}; });
  expect_value("negative or too large",
               [](Tensor& t) { t.shape = {Index{1} << 40, Index{1} << 40}; });
  expect_value("negative or too large", [](Tensor& t) { t.shape = {-2, -3}; });
  expect_value("not fp64", [](Tensor& t) { t.dtype = DType::fp64; });
  expect_value("read-only", [](Tensor& t) { t.read_only = true; });
  expect_value<MismatchError>("w has the shape [2, 3], and its gradient [6]",
                              [](Tensor& t) { t.shape = {2, 3}; });
  expect<TensorError>("the gradient of b is null",
                      [](auto& p, auto& /*options*/) { p[1].grad = {}; });
  expect<TensorError>("not int32",
                      [](auto& p, auto& /*options*/) { p[1].grad = Flat{{1}, DType::int32}; });
  expect<TensorError>("parameter 1 has no name",
                      [](auto& p, auto& /*options*/) { p[1].name = ""; });
  expect<TensorError>("at least one use", [](auto& p, auto& /*options*/) { p[1].uses = 0; });
}

TEST_F(Refusal, S2OverlapThatWasNotDeclared) {
  expect<TensorError>("two parameters are named w",
                      [](auto& p, auto& /*options*/) { p[1].name = "w"; });
  expect<TensorError>("the value of w overlaps the gradient of w",
                      [](auto& p, auto& /*options*/) { p[0].grad = std::get<Tensor>(p[0].value); });
  expect<TensorError>("the gradient of w overlaps the value of b", [](auto& p, auto& /*options*/) {
    p[1].value = Tensor{matrix_view(std::get<Tensor>(p[0].grad)).address_of(5), DType::fp32, {1}};
  });
}

TEST_F(Refusal, StateTooLargeForMemory) {
  const Flat huge{{Index{1} << 45}};
  EXPECT_THAT([&] { ShardedAdamW(shared_world(), {{"w", huge, huge}}); },
              throws<MemoryError>("the optimizer's state is too large"));
}

TEST_F(Refusal, R8RanksThatDisagree) {
  if (ranks() == 1) GTEST_SKIP() << "a lone rank agrees with itself";
  expect_disagreement(
      fmt::format("rank 0 has `lr` = 0.001, and another has `lr` = 0.002 (on rank {})",
                  ranks() - 1),
      [](auto& /*p*/, Options& o) { o.adamw.lr = 0.002; });
  expect_disagreement("`max_norm` = 1", [](auto& /*p*/, Options& o) { o.max_norm = 1; });
  expect_disagreement("`sharded` = false", [](auto& /*p*/, Options& o) { o.sharded = false; });
  expect_disagreement("1 `groups`", [](auto& /*p*/, Options& o) { o.groups = {{.name = "g"}}; });
  expect_disagreement("the parameter b [1] in fp32", [](auto& p, auto& /*o*/) { p.pop_back(); });
  expect_disagreement("another has the parameter b",
                      [](auto& p, auto& /*o*/) { std::swap(p[0], p[1]); });
  expect_disagreement("b [2] in fp32", [](auto& p, auto& /*o*/) { p[1] = callers("b", {1, 2}); });
  expect_disagreement("b [1] in bf16",
                      [](auto& p, auto& /*o*/) { p[1] = callers("b", {1}, DType::bf16); });
  expect_disagreement("no decay", [](auto& p, auto& /*o*/) { p[1].decay = false; });
  expect_disagreement("(frozen)", [](auto& p, auto& /*o*/) { p[1].frozen = true; });
}

class Running : public testing::Test {
 protected:
  Running() {
    fill(optimizer.gradient(0), {3, 4});
    optimizer.step();
    before = bits();
  }

  void TearDown() override {
    EXPECT_EQ(bits(), before);
    EXPECT_EQ(optimizer.step().grad_norm(), 5);
  }

  std::vector<Values> bits() {
    return {values_in(optimizer.weight(0)),
            state_of(optimizer, Quantity::m, 0),
            state_of(optimizer, Quantity::v, 0),
            {static_cast<double>(optimizer.step_count())}};
  }

  ShardedAdamW optimizer{
      shared_world(),
      {callers("w", {1, 2}), {.name = "frozen", .value = tensor_of({1}), .frozen = true}},
      {.check_every = 1}};
  std::vector<Values> before;
};

TEST_F(Running, AGradientScaleIsCheckedEvenOnASkip) {
  for (const double bad : {0.0, -1.0, kNan, kInf, 1e39, 1e-39}) {
    for (const bool skip : {false, true}) {
      EXPECT_THAT(([&] { optimizer.step({.gradient_scale = bad, .skip = skip}); }),
                  throws<OptionError>("`gradient_scale`"));
    }
  }
  EXPECT_THAT([&] { optimizer.step({.count = -1}); }, throws<OptionError>("`count`"));
}

TEST_F(Running, SettingsThatAreRefusedAreNotTaken) {
  EXPECT_THAT([&] { optimizer.set_lr(kNan); }, throws<OptionError>("`lr`"));
  EXPECT_THAT(([&] { optimizer.set({.lr = 5, .amsgrad = true}); }),
              throws<OptionError>("`amsgrad` cannot change"));
  EXPECT_THAT([&] { optimizer.set({.name = "head"}); }, throws<OptionError>("none named head"));
  EXPECT_EQ(optimizer.step({.skip = true}).lr(), 1e-3);
}

TEST_F(Running, StateThatDoesNotFit) {
  EXPECT_THAT([&] { optimizer.write(Quantity::master, 0, floats({1})); },
              throws<StateError>("w has 2 elements, not 1"));
  EXPECT_THAT(([&] { optimizer.write(Quantity::v, 0, floats({1, -1})); }),
              throws<StateError>("negative"));
  EXPECT_THAT([&] { optimizer.read(Quantity::v_max, 0); }, throws<StateError>("AMSGrad"));
  EXPECT_THAT([&] { optimizer.write(Quantity::m, 1, floats({1})); }, throws<StateError>("frozen"));
  EXPECT_THAT([&] { optimizer.set_counts(1, std::vector<std::uint64_t>(is_last_rank() ? 3 : 2)); },
              throws<StateError>("3 update counts for 2"));
}

TEST_F(Running, NamesAndNumbersThatDoNotExist) {
  EXPECT_THAT([&] { optimizer.id_of("v"); }, throws<MismatchError>("named v"));
  EXPECT_THAT([&] { optimizer.weight(2); }, throws<MismatchError>("no parameter 2"));
  EXPECT_THAT([&] { optimizer.finish_gradient(-1); }, throws<MismatchError>("no parameter -1"));
  EXPECT_THAT([&] { optimizer.tally(0); }, throws<MismatchError>("no tally 0"));
  EXPECT_THAT([&] { optimizer.gradient(1); }, throws<UsageError>("frozen"));
}

TEST_F(Running, CallsOutOfTurn) {
  optimizer.finish_gradient(0);
  EXPECT_THAT([&] { optimizer.finish_gradient(0); }, throws<UsageError>("used more than"));
  EXPECT_THAT([&] { optimizer.no_gradient(0); }, throws<UsageError>("used more than"));
  EXPECT_THAT([&] { optimizer.zero_gradients(); }, throws<UsageError>("used more than"));
  EXPECT_THAT([&] { optimizer.broadcast_weights(); }, throws<UsageError>("step() must come first"));
}

TEST_F(Running, S19StepOverflow) {
  optimizer.set_counts(1, std::vector<std::uint64_t>{std::numeric_limits<std::uint64_t>::max(), 0});
  EXPECT_THAT([&] { optimizer.step(); }, throws<StepOverflowError>("overflow"));
  optimizer.set_counts(1, std::vector<std::uint64_t>{1, 0});
}

TEST_F(Running, R8RanksThatComeToDisagreeApplyNothing) {
  if (ranks() == 1) GTEST_SKIP() << "a lone rank agrees with itself";
  for (const StepOptions& odd : {StepOptions{.count = 1}, StepOptions{.gradient_scale = 2}}) {
    EXPECT_EQ(optimizer.step(is_last_rank() ? odd : StepOptions{}).skip_reason(),
              SkipReason::ranks_disagree);
  }
  if (is_last_rank()) optimizer.set_lr(0.5);
  EXPECT_EQ(optimizer.step().skip_reason(), SkipReason::ranks_disagree);
  optimizer.set_lr(0.5);
  EXPECT_THAT([&] { optimizer.read(is_last_rank() ? Quantity::m : Quantity::v, 0); },
              throws<MismatchError>("the ranks disagree"));
  EXPECT_THAT([&] { optimizer.set_counts(rank(), std::vector<std::uint64_t>(2)); },
              throws<MismatchError>("a step count of 1"));
}

TEST(LayerRefusal, ADeferredGatherAndAParameterTooLargeForMemory) {
  nn::Sequential first(context());
  first.add<nn::Linear>(2, 2, nn::Zeros{});
  const nn::Sequential model = std::move(first);
  EXPECT_THAT([&] { ShardedAdamW(shared_world(), model.parameters(), {.defer_gather = true}); },
              throws<OptionError>("the layer of 0.weight"));
  EXPECT_THAT([] { nn::Linear(context(), Index{1} << 25, Index{1} << 25, nn::Zeros{}); },
              throws<MemoryError>("too large"));
}

TEST(Counts, ANominalCountWithoutACountIsRefused) {
  ShardedAdamW optimizer(shared_world(), {callers("w", {1})}, {.nominal_count = 8});
  EXPECT_THAT([&] { optimizer.step(); }, throws<OptionError>("`count` is needed"));
}

}  // namespace
}  // namespace lockstep::test
