// Each layer's backward against finite differences of its forward.

#include <gmock/gmock.h>

#include <cmath>
#include <cstring>
#include <iterator>
#include <map>
#include <set>
#include <utility>

#include "kernels/backend.hpp"
#include "model/families/registry.hpp"
#include "model/layers/attention.hpp"
#include "model/layers/layers.hpp"
#include "model/layers/linear.hpp"
#include "support/files.hpp"
#include "support/values.hpp"

namespace lockstep::test {
namespace {

constexpr Index kSeqLen = 5;
constexpr Index kTokens = 2 * kSeqLen;
constexpr Index kVocabulary = 11;
constexpr Index kWidth = 12;
constexpr Index kLogits = 3 * kVocabulary;

/// All in one array, end to end but for their padding.
class PlainParameters final : public ParamAccess {
 public:
  explicit PlainParameters(std::vector<ParamSpec> specs, bool admits_adjacency = true)
      : finished(specs.size()),
        specs_(std::move(specs)),
        admits_adjacency_(admits_adjacency),
        written_(specs_.size()) {
    for (const ParamSpec& spec : specs_) {
      starts_.push_back(std::ssize(weights_));
      std::ranges::copy(random_values(spec.size(), std::ssize(starts_) - 1, DType::fp32, 0.5),
                        std::back_inserter(weights_));
      weights_.resize(weights_.size() + spec.padding());
    }
    gradients_.resize(weights_.size(), static_cast<float>(kNan));
    leased_ = gradients_;
  }

  TensorView weight(ParamId id) { return specs_[id].view(&weights_[starts_[id]], DType::fp32); }
  bool was_written(ParamId id) const { return written_[id] > 0; }

  const Shape& shape(ParamId id) const override { return specs_[id].shape; }
  bool requires_grad(ParamId id) const override { return !frozen.contains(id); }
  bool is_followed_by_next(ParamId id) const override {
    return admits_adjacency_ && specs_[id].padding() == 0;
  }
  void prefetch(ParamId id) override { prefetched.insert(id); }
  GradientSlot gradient(ParamId id) override {
    return {specs_[id].view(&gradients_[starts_[id]], DType::fp32), written_[id]++ > 0};
  }
  void gradient_ready(ParamId id) override { ++finished[id]; }

  std::vector<int> finished;
  std::set<ParamId> frozen;
  std::set<ParamId> prefetched;
  std::set<ParamId> acquired_unannounced;
  std::map<ParamId, int> leases;

 private:
  /// A weight is in place only while it is leased, so a kernel that outlives its lease reads NaN.
  TensorView lend_weight(ParamId id) override {
    if (!prefetched.contains(id)) acquired_unannounced.insert(id);
    ++leases[id];
    std::copy_n(&weights_[starts_[id]], specs_[id].size() + specs_[id].padding(),
                &leased_[starts_[id]]);
    return specs_[id].view(&leased_[starts_[id]], DType::fp32);
  }
  void release_weight(ParamId id) noexcept override {
    if (--leases[id] > 0) return;
    leases.erase(id);
    std::fill_n(&leased_[starts_[id]], specs_[id].size(), static_cast<float>(kNan));
  }

  std::vector<ParamSpec> specs_;
  bool admits_adjacency_;
  std::vector<Index> starts_;
  std::vector<float> weights_;
  std::vector<float> leased_;
  std::vector<float> gradients_;
  std::vector<int> written_;
};

class LayerTest : public testing::Test {
 protected:
  ForwardContext context_for(ParamAccess& parameters, bool training) {
    tally = {};
    return {backend.device->main_stream(),
            *backend.model_ops,
            parameters,
            *pool,
            DType::fp32,
            {tokens.data(), targets.data(), 2, kSeqLen},
            {&tally, training ? &unit_scale : nullptr},
            training,
            kTokens,
            kLogits,
            recompute};
  }

  Activation random_activation(Index cols, Index seed) {
    if (cols == 0) return {};
    Activation value = pool->take(DType::fp32, kTokens, cols, kTokens);
    std::memcpy(value.view.data, encode(random_values(value.view.size(), seed), DType::fp32).data(),
                value.view.bytes());
    return value;
  }

  /// The objective is the tallied loss, plus the output dotted with a random gradient.
  void check_gradients(Layer& layer, Index input_cols, Index output_cols) {
    PlainParameters parameters(params.specs(), packed);
    parameters.frozen = frozen;
    const Activation input = random_activation(input_cols, 100);
    const Activation output_grad = random_activation(output_cols, 101);
    const ForwardContext training = context_for(parameters, true);
    layer.forward(training, input);
    const Activation input_grad = layer.backward(training, output_grad);

    const auto objective = [&] {
      const Activation output = layer.forward(context_for(parameters, false), input);
      double sum = tally.loss;
      for (Index i = 0; i < output.view.size(); ++i) {
        sum += static_cast<double>(output.view.as<float>()[i]) * output_grad.view.as<float>()[i];
      }
      return sum;
    };
    if (input_cols > 0) {
      EXPECT_LT(relative_distance(values_of(input_grad.view), slopes(input.view, objective)), 1e-3);
    }
    for (ParamId id = 0; id < std::ssize(params.specs()); ++id) {
      SCOPED_TRACE(params.specs()[id].name);
      EXPECT_NE(parameters.was_written(id), frozen.contains(id));
      EXPECT_EQ(parameters.finished[id], frozen.contains(id) ? 0 : params.specs()[id].uses);
      if (frozen.contains(id)) continue;
      EXPECT_LT(relative_distance(values_of(parameters.gradient(id).view),
                                  slopes(parameters.weight(id), objective)),
                1e-3);
    }
    EXPECT_THAT(parameters.leases, testing::IsEmpty());
  }

  /// By a five-point stencil, whose step can be long enough to rise above fp32's noise.
  static Values slopes(TensorView variable, const std::function<double()>& objective) {
    constexpr float kStep = 0x1p-5F;
    Values result;
    for (float& value : std::span(variable.as<float>(), variable.size())) {
      const float centre = value;
      const auto at = [&](float steps) {
        value = centre + steps * kStep;
        return objective();
      };
      result.push_back((8 * (at(1) - at(-1)) - (at(2) - at(-2))) / (12 * kStep));
      value = centre;
    }
    return result;
  }

  Backend backend = make_cpu_backend(1);
  std::unique_ptr<ActivationPool> pool = std::make_unique<ActivationPool>(*backend.device);
  ParamList params;
  std::array<Token, kTokens> tokens{3, 3, 0, 10, 7, 1, 3, 9, 9, 2};
  std::array<Token, kTokens> targets{3, 0, kIgnoredTarget, 7, 1, 3, 9, kIgnoredTarget, 2, 10};
  LossTally tally;
  float unit_scale = 1;
  Recompute recompute = Recompute::nothing;
  bool packed = true;
  std::set<ParamId> frozen;
};

TEST_F(LayerTest, Embedding) {
  const ParamId table = params.declare("tokens", {kVocabulary, kWidth});
  Embedding layer(table, params.declare("positions", {kSeqLen + 2, kWidth}));
  check_gradients(layer, 0, kWidth);
}

TEST_F(LayerTest, LinearWithSeveralProjectionsOfEachKind) {
  Linear layer(
      {Projection::declare(params, "a", {kWidth, 7}),
       Projection::declare(params, "b", {.inputs = kWidth, .outputs = 3, .has_bias = false}),
       Projection::declare(
           params, "c",
           {.inputs = kWidth, .outputs = 5, .layout = Projection::Layout::inputs_first})});
  check_gradients(layer, kWidth, 15);
}

TEST_F(LayerTest, LinearWithPackedProjectionsAndWithTheSameApart) {
  // Only the first three can share a matmul.
  Linear layer(Projection::declare_packed(
      params, {{"q", {kWidth, 7}},
               {"k", {kWidth, 3}},
               {"v", {kWidth, 2}},
               {"w", {.inputs = kWidth, .outputs = 4, .has_bias = false}}}));
  for (const bool adjacent : {true, false}) {
    packed = adjacent;
    check_gradients(layer, kWidth, 16);
  }
  EXPECT_THAT(params.saved_order(), testing::ElementsAre(0, 4, 1, 5, 2, 6, 3));
}

TEST_F(LayerTest, LayerNormAndRmsNorm) {
  for (const Norm kind : {Norm::layer, Norm::rms}) {
    params = {};
    LayerNorm layer(params, "norm", kWidth, 1e-5F, kind);
    check_gradients(layer, kWidth, kWidth);
  }
}

TEST_F(LayerTest, GeluMlp) {
  const Projection expand = Projection::declare(params, "expand", {kWidth, 7});
  GeluMlp layer(expand, Projection::declare(params, "contract", {7, kWidth}));
  check_gradients(layer, kWidth, kWidth);
}

TEST_F(LayerTest, CausalAttention) {
  CausalAttention layer(3);
  check_gradients(layer, 3 * kWidth, kWidth);
}

TEST_F(LayerTest, CrossEntropyHeadInChunks) {
  CrossEntropyHead layer(params, params.declare("table", {kVocabulary, kWidth}));
  check_gradients(layer, kWidth, 0);
  EXPECT_EQ(tally.count, 8);
}

class Identity final : public Layer {
 public:
  Activation forward(const ForwardContext& /*context*/, Activation input) override { return input; }
  Activation backward(const ForwardContext& /*context*/, Activation output_grad) override {
    return output_grad;
  }
};

TEST_F(LayerTest, ResidualAroundLayersThatShareTheirTensors) {
  Residual layer;
  layer.branch().add<Linear>(Projection::declare(params, "qkv", {kWidth, 3 * kWidth}));
  layer.branch().add<CausalAttention>(2);  // Keeps its output, which the sum must not overwrite.
  check_gradients(layer, kWidth, kWidth);

  params = {};
  Residual doubled;
  doubled.branch().add<Sequential>().add<Identity>();  // Hands back the addend itself.
  check_gradients(doubled, kWidth, kWidth);
}

class WholeModel final : public Layer {
 public:
  explicit WholeModel(const LanguageModel& model) : model_(model) {}

  Activation forward(const ForwardContext& context, Activation /*input*/) override {
    model_.forward(context);
    return {};
  }
  Activation backward(const ForwardContext& context, Activation /*output_grad*/) override {
    model_.backward(context);
    return {};
  }

 private:
  const LanguageModel& model_;
};

const ModelConfig kTiny{
    .layers = 2, .heads = 2, .width = 6, .context = kSeqLen, .vocabulary = kVocabulary};

TEST_F(LayerTest, Gpt2WithItsTiedHead) {
  const LanguageModel model = build_model(kTiny);
  params = model.params;
  WholeModel layer(model);
  check_gradients(layer, 0, 0);
}

const ModelConfig kTinyLlama{.model_type = "llama",
                             .layers = 1,
                             .heads = 4,
                             .width = 7,
                             .context = kSeqLen,
                             .vocabulary = kVocabulary,
                             .mlp_width = 5,
                             .tied_head = false,
                             .kv_heads = 2,
                             .head_size = 4,
                             .gated_mlp = true,
                             .rope = Rope{}};

TEST_F(LayerTest, LlamaWithEveryBiasAndRecomputation) {
  const LanguageModel model = build_model(kTinyLlama);
  params = model.params;
  recompute = Recompute::blocks;
  WholeModel layer(model);
  check_gradients(layer, 0, 0);
}

TEST_F(LayerTest, BothFamiliesWithLightRecomputation) {
  recompute = Recompute::light;
  for (const ModelConfig& config : {kTiny, kTinyLlama}) {
    const LanguageModel model = build_model(config);
    params = model.params;
    WholeModel layer(model);
    check_gradients(layer, 0, 0);
  }
}

TEST_F(LayerTest, BothFamiliesLeaveOutTheGradientsOfFrozenParameters) {
  for (const ModelConfig& config : {kTiny, kTinyLlama}) {
    const LanguageModel model = build_model(config);
    params = model.params;
    WholeModel layer(model);
    // In turn, one of each three is trained, and then one of each three is frozen.
    for (const int turn : {0, 1, 2, 3, 4, 5}) {
      frozen.clear();
      for (ParamId id = 0; id < std::ssize(params.specs()); ++id) {
        if ((id % 3 == turn % 3) == (turn >= 3)) frozen.insert(id);
      }
      check_gradients(layer, 0, 0);
    }
  }
}

TEST_F(LayerTest, EachWeightIsPrefetchedBeforeItIsAcquired) {
  for (const ModelConfig& config : {kTiny, kTinyLlama}) {
    const LanguageModel model = build_model(config);
    PlainParameters parameters(model.params.specs());
    model.forward(context_for(parameters, true));
    parameters.prefetched.clear();
    model.backward(context_for(parameters, true));
    EXPECT_THAT(parameters.acquired_unannounced, testing::IsEmpty());
  }
}

/// Notes what each forward pass is told.
class Probe final : public Layer {
 public:
  Activation forward(const ForwardContext& context, Activation input) override {
    seen.emplace_back(context.training, context.saves_for_backward);
    return input;
  }
  Activation backward(const ForwardContext& /*context*/, Activation output_grad) override {
    return output_grad;
  }

  std::vector<std::pair<bool, bool>> seen;
};

TEST_F(LayerTest, ARecomputedBlockIsInTrainingBothTimes) {
  recompute = Recompute::blocks;
  Recomputable block;
  const Probe& probe = block.layers().add<Probe>();
  PlainParameters none({});
  block.forward(context_for(none, true), random_activation(1, 0));
  block.backward(context_for(none, true), {});
  EXPECT_THAT(probe.seen, testing::ElementsAre(std::pair(true, false), std::pair(true, true)));
}

TEST(LogitChunks, AreAsFewAndAsEvenAsCanBe) {
  EXPECT_EQ(CrossEntropyHead::chunk_rows(50257, Index{1} << 30, 65536), 16384);
  EXPECT_EQ(CrossEntropyHead::chunk_rows(50257, Index{1} << 28, 16384), 4096);
  EXPECT_EQ(CrossEntropyHead::chunk_rows(256, Index{1} << 24, 100), 100);
  EXPECT_EQ(CrossEntropyHead::chunk_rows(1000, 10, 100), 1);
}

TEST_F(LayerTest, BackwardNeedsATrainingForwardPass) {
  CausalAttention layer(1);
  PlainParameters none({});
  layer.forward(context_for(none, false), random_activation(3 * kWidth, 1));
  EXPECT_THAT(
      rejection_of([&] { layer.backward(context_for(none, true), random_activation(kWidth, 2)); }),
      testing::HasSubstr("training forward"));
}

TEST_F(LayerTest, ActivationsStayWithinTheirBoundAndStopGrowing) {
  for (ModelConfig config : {kTiny, kTinyLlama}) {
    config.layers = 12;
    std::vector<Index> peaks;
    for (const Recompute saving : {Recompute::nothing, Recompute::light, Recompute::blocks}) {
      recompute = saving;
      pool = std::make_unique<ActivationPool>(*backend.device);
      const LanguageModel model = build_model(config);
      PlainParameters parameters(model.params.specs());
      model.forward(context_for(parameters, false));
      EXPECT_LE(pool->bytes(), activation_bytes(config, {DType::fp32, kTokens, kLogits}));
      for (int step = 0; step < 3; ++step) {
        model.forward(context_for(parameters, true));
        model.backward(context_for(parameters, true));
        if (step == 0) peaks.push_back(pool->bytes());
      }
      EXPECT_EQ(pool->bytes(), peaks.back());
      EXPECT_LE(pool->bytes(),
                activation_bytes(config, {DType::fp32, kTokens, kLogits, true, recompute}));
    }
    EXPECT_LT(peaks[1], peaks[0] * 9 / 10);
    EXPECT_LT(peaks[2], peaks[0] / 4);
  }
}

TEST(ActivationPool, R25HandsOutTheLastBufferToReturnWithoutASearch) {
  const Backend backend = make_cpu_backend(1);
  auto pool = std::make_unique<ActivationPool>(*backend.device);
  std::vector<Activation> loans(3);
  for (Activation& loan : loans) loan = pool->take(DType::fp32, 1, 4, 2);
  const void* last = loans[2].view.data;
  loans[0] = {};
  loans[2] = {};
  const Activation again = pool->take(DType::bf16, 2, 8, 2);
  EXPECT_EQ(again.view.data, last);
  EXPECT_EQ(pool->bytes(), 3 * 32);
  pool.reset();
  EXPECT_EQ(loans[1].memory->bytes(), 32) << "a loan may outlive its pool";
}

}  // namespace
}  // namespace lockstep::test
