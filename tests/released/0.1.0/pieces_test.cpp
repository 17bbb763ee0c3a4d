// The parts of a step on their own.

#include <cmath>
#include <limits>

#include "api/support.hpp"

namespace lockstep::test {
namespace {

Values row_of(const Values& values, Index row) {
  return {values.begin() + 12 * row, values.begin() + 12 * (row + 1)};
}

UpdateTensors fresh_tensors(const Values& weights, DType dtype = DType::fp32) {
  const Values zeros(weights.size());
  UpdateTensors tensors{tensor_of(weights, dtype), tensor_of(zeros, dtype), tensor_of(zeros),
                        tensor_of(zeros)};
  if (dtype != DType::fp32) tensors.master = tensor_of(weights);
  return tensors;
}

/// Runs the fixture's first tensor through the fused update and through the reference.
void check_pieces(const std::string& name, const AdamW& adamw, DType dtype) {
  SCOPED_TRACE(name);
  Values weights = row_of(from_pytorch("start"), 0);
  UpdateTensors tensors = fresh_tensors(weights, dtype);
  Values m(12);
  Values v(12);
  Values v_max(adamw.amsgrad ? 12 : 0);
  if (adamw.amsgrad) tensors.v_max = tensor_of(v_max);
  std::uint64_t updates = 0;
  for (Index step = 0; step < 6; ++step) {
    Values gradient = row_of(from_pytorch("gradients"), 3 * step);
    for (double& value : gradient) value *= 8;
    fill(tensors.grad, gradient);
    const double clip =
        name == "clipped" ? std::min(1.0, 2 / (from_pytorch(name + "/norm")[step] + 1e-6)) : 1;
    EXPECT_EQ(adamw_update(context(), {tensors}, adamw, {.updates = updates, .skip = true}),
              updates);
    EXPECT_EQ(reference_update({weights, gradient, m, v, v_max}, adamw, {updates, 8, clip}),
              updates + 1);
    updates = adamw_update(context(), {tensors}, adamw, {updates, 8, clip});
    EXPECT_EQ(values_in(tensors.grad), gradient);
  }
  const Values master = values_in(tensors.master.value_or(tensors.value));
  EXPECT_EQ(values_in(tensors.value), HostTensor(dtype, 1, 12, master).values());
  for (const auto& [word, ours, reference] : {std::tuple{"master", master, weights},
                                              {"m", values_in(tensors.m), m},
                                              {"v", values_in(tensors.v), v}}) {
    const Values expected = from_pytorch(name + "/" + word + "/a");
    EXPECT_TRUE(are_close(ours, expected, 3e-6, 3e-7)) << word;
    EXPECT_TRUE(are_close(reference, expected, 3e-6, 3e-7)) << word;
  }
}

TEST(Pieces, TheUpdateAndTheReferenceFollowPyTorch) {
  for (const DType dtype : kAllDTypes) {
    check_pieces("defaults", {}, dtype);
    check_pieces("amsgrad", {.lr = 0.1, .beta2 = 0.5, .amsgrad = true}, dtype);
    check_pieces("maximize", {.lr = 0.1, .weight_decay = 0.5, .maximize = true}, dtype);
    check_pieces("clipped", {.lr = 0.1, .eps = 0.1}, dtype);
  }
}

TEST(Pieces, TheUpdateReachesEveryElementOfEveryTensor) {
  std::vector<UpdateTensors> all;
  for (const Index size : {Index{0}, Index{1}, kBlockSize, 2 * kBlockSize + 3}) {
    all.push_back(fresh_tensors(Values(size, 1)));
    fill(all.back().grad, Values(size, -3));
  }
  EXPECT_EQ(adamw_update(context(), all, {.lr = 0.5, .weight_decay = 0}, {}), 1);
  for (const UpdateTensors& tensors : all)
    EXPECT_THAT(values_in(tensors.value), testing::Each(testing::DoubleNear(1.5, 1e-6)));
}

TEST(Pieces, CoefficientsHaveTheirDefinedValues) {
  AdamW adamw{
      .lr = 0.1, .beta1 = 0.5, .beta2 = 0.75, .eps = 0.25, .weight_decay = 2, .maximize = true};
  const UpdateStep second{.updates = 1, .gradient_scale = 1024, .clip_factor = 0.5};
  const UpdateCoefficients c = adamw_coefficients(adamw, second);
  EXPECT_THAT((std::array{c.unscale * c.clip, c.beta1, c.rest1, c.beta2, c.rest2, c.decay, c.eps}),
              testing::ElementsAre(-0x1p-11F, 0.5F, 0.5F, 0.75F, 0.25F, 0.8F, 0.25F));
  EXPECT_FLOAT_EQ(c.step_size, 0.1F / 0.75F);
  EXPECT_FLOAT_EQ(c.v_correction, 4 / std::sqrt(7.0F));
  adamw.eps_form = EpsilonForm::folded;
  EXPECT_FLOAT_EQ(adamw_coefficients(adamw, second).step_size, std::sqrt(7.0F) / 30);
  EXPECT_EQ(adamw_coefficients(adamw, second).v_correction, 1);
  EXPECT_FALSE(adamw_coefficients(adamw, {.skip = true}).active);
}

TEST(Pieces, AFaultInAnyTensorChangesNone) {
  const UpdateTensors sound = fresh_tensors({1, 2});
  fill(sound.grad, {1, 1});
  const auto with = [&](auto spoil, const AdamW& adamw = {}, const UpdateStep& step = {}) {
    UpdateTensors faulty = fresh_tensors({3, 4});
    spoil(faulty);
    return [=] { return adamw_update(context(), {sound, faulty}, adamw, step); };
  };
  const auto as_it_is = [](UpdateTensors& /*tensors*/) {};
  EXPECT_THAT(with([](auto& t) { t.v = {}; }), throws<TensorError>("v of tensor 1 is null"));
  EXPECT_THAT(with([](auto& t) { t.v = t.m; }), throws<TensorError>("overlaps"));
  EXPECT_THAT(with([&](auto& t) { t.grad = sound.value; }), throws<TensorError>("overlaps"));
  EXPECT_THAT(with([](auto& t) { t.grad = tensor_of({1}); }),
              throws<MismatchError>("its gradient [1]"));
  EXPECT_THAT(with([](auto& t) { t.m = tensor_of({1}); }),
              throws<StateError>("must be fp32 [2], not fp32 [1]"));
  EXPECT_THAT(with([](auto& t) { t.m = tensor_of({0, 0}, DType::bf16); }),
              throws<StateError>("not bf16"));
  EXPECT_THAT(with([](auto& t) { t.master = tensor_of({0, 0}); }),
              throws<StateError>("its own master"));
  EXPECT_THAT(with(as_it_is, {.amsgrad = true}), throws<StateError>("v_max"));
  EXPECT_THAT(with(as_it_is, {.beta1 = 1}), throws<OptionError>("`beta1`"));
  EXPECT_THAT(with(as_it_is, {}, {.gradient_scale = 0, .skip = true}),
              throws<OptionError>("`gradient_scale`"));
  EXPECT_THAT(with(as_it_is, {}, {.clip_factor = 0}), throws<OptionError>("`clip_factor`"));
  EXPECT_THAT(with(as_it_is, {}, {.updates = std::numeric_limits<std::uint64_t>::max()}),
              throws<StepOverflowError>("overflow"));
  EXPECT_EQ(values_in(sound.value), (Values{1, 2}));

  with([&](auto& t) { t.grad = sound.grad; })();  // What is only read may be shared.
  EXPECT_LT(values_in(sound.value).front(), 1);
}

TEST(Pieces, StatisticsAreRightAcrossTheRangeAndWriteNothing) {
  Values tiny(2 * kBlockSize + 1, 1e-30);
  Tensor huge = tensor_of(Values(100, -1e20));
  huge.read_only = true;
  const GradientStatistics found = measure_gradients(
      context(), {tensor_of(tiny), tensor_of({}), huge, tensor_of({3}, DType::fp16)});
  EXPECT_TRUE(found.finite && !found.first_bad);
  EXPECT_EQ(found.largest, 1e20F);
  EXPECT_NEAR(found.norm / 1e21, 1, 1e-7);
  EXPECT_NEAR(measure_gradients(context(), {tensor_of(tiny)}).norm / std::sqrt(tiny.size()) / 1e-30,
              1, 1e-7);
  EXPECT_EQ(measure_gradients(context(), {}).norm, 0);

  for (const double bad : {kNan, -kInf}) {
    tiny.back() = bad;
    const GradientStatistics spoiled = measure_gradients(
        context(), {huge, tensor_of({}), tensor_of(tiny, DType::bf16), tensor_of({kInf})});
    EXPECT_FALSE(spoiled.finite);
    EXPECT_EQ(spoiled.first_bad, 2);
    EXPECT_TRUE(are_close({spoiled.largest, spoiled.norm}, Values(2, std::abs(bad)), 0));
  }
}

TEST(Pieces, UnscalingSeesTheStoredAndTheUnscaledValueAndKeepsNan) {
  for (const DType dtype : kAllDTypes) {
    const Tensor clean = tensor_of({24, -32}, dtype);
    EXPECT_EQ(unscale_gradients(context(), {clean}, 8).norm, 5);
    EXPECT_EQ(values_in(clean), (Values{3, -4}));

    const Tensor stored = tensor_of({kNan, 0x1p10, kInf}, dtype);
    EXPECT_FALSE(unscale_gradients(context(), {stored}, 0x1p20).finite);
    EXPECT_TRUE(are_close(values_in(stored), {kNan, 0x1p-10, kInf}, 0));

    const Tensor overflowing = tensor_of({dtype == DType::fp16 ? 0x1p15 : 0x1p127}, dtype);
    EXPECT_EQ(unscale_gradients(context(), {clean, overflowing}, 0.5).first_bad, 1);
    EXPECT_THAT([&] { unscale_gradients(context(), {clean}, kInf); },
                throws<OptionError>("`gradient_scale`"));
    EXPECT_THAT(([&] { unscale_gradients(context(), {clean, clean}, 2); }),
                throws<TensorError>("overlaps"));
    EXPECT_EQ(values_in(clean), (Values{6, -8}));
  }
}

}  // namespace
}  // namespace lockstep::test
