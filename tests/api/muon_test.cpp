#include <cmath>

#include "api/support.hpp"

namespace lockstep::test {
namespace {

/// Its gradient has the singular values 0.6 and 0.8 once it is normalized.
Parameter matrix(const std::string& name, Shape shape, const std::string& group) {
  std::vector<float> gradient(element_count(shape));
  gradient[0] = 3;
  gradient[shape[1] + 1] = -4;
  return {name, context().upload(std::vector<float>(gradient.size(), 1), shape),
          context().upload(gradient, shape), group};
}

double after_five_iterations(double value) {
  for (int i = 0; i < 5; ++i)
    value = 3.4445 * value - 4.7750 * std::pow(value, 3) + 2.0315 * std::pow(value, 5);
  return value;
}

Options muon_options() {
  return {.adamw = {.lr = 0.1, .weight_decay = 0.5},
          .groups = {{.name = "rms", .rule = Rule::muon},
                     {.name = "original",
                      .maximize = true,
                      .rule = Rule::muon,
                      .momentum = 0.5,
                      .nesterov = false,
                      .muon_scaling = MuonScaling::original}},
          .check_every = 1};
}

std::vector<Parameter> muon_parameters() {
  return {matrix("a", {2, 9}, "rms"), matrix("b", {8, 2}, "original"),
          matrix("c", {2, 8}, "original"), matrix("d", {2, 2}, "")};
}

TEST(MuonGroups, ChooseTheirRuleAndScalingUnderOneNorm) {
  ShardedAdamW optimizer(shared_world(), muon_parameters(), muon_options());
  EXPECT_NEAR(optimizer.step().grad_norm(), 10, 1e-6);
  for (const auto& [id, cols, scale] : {std::tuple(0, 9, 0.6), {1, 2, -2}, {2, 8, -1}}) {
    Values right(id == 0 ? 18 : 16, 0.95);
    right[0] -= 0.1 * scale * after_five_iterations(0.6);
    right[cols + 1] += 0.1 * scale * after_five_iterations(0.8);
    EXPECT_TRUE(are_close(values_in(optimizer.weight(id)), right, 1e-5)) << id;
  }
  EXPECT_TRUE(are_close(values_in(optimizer.weight(3)), {0.85, 0.95, 0.95, 1.05}, 1e-6));
  EXPECT_NEAR(state_of(optimizer, Quantity::momentum, 0)[0], 0.05 * 3, 1e-7);
  EXPECT_THROW(optimizer.read(Quantity::v, 0), Error);

  optimizer.set({.name = "original", .momentum = 0.25});
  optimizer.step();
  EXPECT_NEAR(state_of(optimizer, Quantity::momentum, 1)[0], -(0.25 * 1.5 + 0.75 * 3), 1e-6);
  if (ranks() == 1) return;
  optimizer.set({.name = "rms", .momentum = rank() == 0 ? 0.5 : 0.6});
  EXPECT_EQ(optimizer.step().skip_reason(), SkipReason::ranks_disagree);
}

TEST(MuonGroups, RefuseWhatCannotBe) {
  const auto making = [](const Parameter& parameter, const Options& options) {
    return [=] { ShardedAdamW(shared_world(), {parameter}, options); };
  };
  Parameter bias = callers("bias", {1, 2});
  bias.group = "rms";
  const Parameter plain = callers("w", {1});
  EXPECT_THAT(making(bias, muon_options()), throws<TensorError>("Muon is for matrices, and bias"));
  EXPECT_THAT(making(plain, {.groups = {{.name = "g", .momentum = 0.9}}}),
              throws<OptionError>("which is not its `rule`"));
  EXPECT_THAT(making(plain, {.groups = {{.name = "g", .rule = Rule::muon, .momentum = 1}}}),
              throws<OptionError>("`momentum` of group g"));
  EXPECT_THAT(making(plain, {.moment_dtype = DType::fp16}),
              throws<OptionError>("`moment_dtype` must be fp32 or bf16"));
  ShardedAdamW optimizer(shared_world(), muon_parameters(), muon_options());
  EXPECT_THAT([&] { optimizer.set({.name = "rms", .rule = Rule::adamw}); },
              throws<OptionError>("`rule` cannot change"));
  EXPECT_THAT([&] { optimizer.set({.momentum = 0.5}); }, throws<OptionError>("name of a group"));
  EXPECT_THAT([&] { optimizer.read(Quantity::v, 0); },
              throws<StateError>("its update rule is Muon"));
}

TEST(MuonGroups, TheirCheckpointGivesAdamWOnlyTheWeights) {
  const SharedFolder folder;
  ShardedAdamW muon(shared_world(), muon_parameters(), muon_options());
  muon.step();
  muon.save(folder / "muon");
  ShardedAdamW adamw(shared_world(), muon_parameters(),
                     {.groups = {{.name = "rms"}, {.name = "original"}}});
  EXPECT_THAT([&] { std::ignore = adamw.load(folder / "muon"); },
              throws<StateError>("Muon's state for a, which now takes AdamW; load_weights()"));
  adamw.load_weights(folder / "muon");
  for (ParamId id = 0; id < 4; ++id)
    EXPECT_EQ(values_in(adamw.weight(id)), values_in(muon.weight(id)));
  EXPECT_EQ(state_of(adamw, Quantity::m, 3), Values(4));
  EXPECT_EQ(adamw.step_count(), 0);
  ShardedAdamW smaller(shared_world(), {matrix("a", {2, 9}, "")});
  EXPECT_THAT([&] { smaller.load_weights(folder / "muon"); },
              throws<StateError>("it also has master/b"));
}

TEST(MomentsInBf16, TakeFourBytesLessAndPassTheCheck) {
  const Index size = 2 * kBlockSize * ranks();
  std::vector<Index> bytes;
  for (const DType moments : {DType::fp32, DType::bf16}) {
    const Parameter w = callers("w", random_values(size, 0), DType::bf16);
    ShardedAdamW optimizer(shared_world(), {w}, {.check_every = 1, .moment_dtype = moments});
    ShardedAdamW with_maximum(
        shared_world(), {callers("w", {1, 2})},
        {.adamw = {.amsgrad = true}, .check_every = 1, .moment_dtype = moments});
    for (int step = 0; step < 3; ++step) {
      fill(optimizer.gradient(0), random_values(size, 10 * step + rank()));
      fill(with_maximum.gradient(0), {1.0 / (1 + 99 * step), 0.1 * step});
      EXPECT_FALSE(optimizer.step().skipped() || with_maximum.step().skipped());
    }
    bytes.push_back(optimizer.diagnostics().state_bytes);
  }
  EXPECT_EQ(bytes[0] - bytes[1], 4 * size / ranks());
}

}  // namespace

}  // namespace lockstep::test
