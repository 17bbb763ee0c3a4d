#include <cmath>
#include <numbers>
#include <numeric>

#include "api/support.hpp"

namespace lockstep::test {
namespace {

using nn::Mode;
using testing::ElementsAre;

Tensor matrix_of(const Values& values, Shape shape, DType dtype = DType::fp32) {
  return context().upload(floats(values), std::move(shape), dtype);
}
Values gradient_of(const Parameter& parameter) {
  return values_in(std::get<Tensor>(parameter.grad));
}
Values value_of(const Parameter& parameter) { return values_in(std::get<Tensor>(parameter.value)); }

/// Gives the model PyTorch's weights, and compares the loss and all gradients. Returns the input's.
Tensor check_model(const std::string& name, nn::Layer& model, nn::Loss& loss, const Tensor& input,
                   double tolerance) {
  for (const Parameter& parameter : model.parameters())
    fill(std::get<Tensor>(parameter.value), from_pytorch(name + "/" + parameter.name));
  const Tensor value = loss.forward(model.forward(input, Mode::training), Mode::training);
  EXPECT_TRUE(are_close(values_in(value), from_pytorch(name + "/loss"), tolerance));
  // An evaluation in between must not disturb what backward needs.
  EXPECT_EQ(values_in(loss.forward(model.forward(input, Mode::inference), Mode::inference)),
            values_in(value));
  Tensor input_grad = model.backward(loss.backward(tensor_of({3})));
  for (const Parameter& parameter : model.parameters()) {
    EXPECT_LT(
        relative_distance(gradient_of(parameter), from_pytorch(name + "/grad/" + parameter.name)),
        tolerance)
        << parameter.name;
  }
  return input_grad;
}

double tolerance_in(DType dtype) { return dtype == DType::fp32 ? 2e-6 : 8 * rounding_of(dtype); }

TEST(Layers, APerceptronFollowsPyTorch) {
  for (const DType dtype : kAllDTypes) {
    nn::Sequential model(context());
    model.add<nn::Linear>(5, 9, nn::Zeros{}, dtype);
    model.add<nn::ReLU>();
    model.add<nn::Linear>(9, 3, nn::Zeros{}, dtype);
    nn::MeanSquaredError loss(context());
    loss.set_target(matrix_of(from_pytorch("perceptron/target"), {4, 3}));
    const Tensor input_grad = check_model(
        "perceptron", model, loss, matrix_of(from_pytorch("perceptron/input"), {4, 5}, dtype),
        tolerance_in(dtype));
    EXPECT_LT(relative_distance(values_in(input_grad), from_pytorch("perceptron/grad/input")),
              tolerance_in(dtype));
  }
}

TEST(Layers, ATransformerWithATiedHeadFollowsPyTorch) {
  for (const DType dtype : kAllDTypes) {
    nn::Sequential model(context());
    const Parameter table = model.add<nn::Embedding>(7, 4, 8, 1, dtype).parameters().front();
    auto& block = model.add<nn::Residual>();
    block.add<nn::LayerNorm>(8, 1e-5F, dtype);
    block.add<nn::Linear>(8, 24, nn::Zeros{}, dtype);
    block.add<nn::CausalAttention>(2);
    block.add<nn::GELU>();
    model.add<nn::Linear>(table);
    nn::CrossEntropy loss(context());
    const std::vector<std::int32_t> ids{3, 0, 3, 6, 1, 2};
    const std::vector<std::int32_t> labels{0, 3, -100, 1, 2, 6};
    loss.set_target(view(labels, {2, 3}));
    check_model("transformer", model, loss, view(ids, {2, 3}), tolerance_in(dtype));
    EXPECT_EQ(model.parameters().size(), 6);
    EXPECT_EQ(model.parameters().front().uses, 2);
    EXPECT_FALSE(ShardedAdamW(shared_world(), model.parameters()).step().skipped());
  }
}

TEST(Layers, LinearTakesAVectorOrABatchAndAccumulatesUntilZeroed) {
  const std::vector<float> weight{1, 2, 3, 4, 5, 6};
  const std::vector<float> bias{10, 20, 30};
  nn::Linear layer(context(), 2, 3, nn::Given{weight, bias});
  const Tensor single = layer.forward(tensor_of({1, -1}), Mode::training);
  EXPECT_EQ(single.shape, Shape{3});
  EXPECT_THAT(values_in(single), ElementsAre(9, 19, 29));
  EXPECT_THAT(values_in(layer.backward(tensor_of({1, 0, 1}))), ElementsAre(6, 8));

  const Tensor batch = layer.forward(matrix_of({1, 0, 0, 1}, {2, 1, 2}), Mode::training);
  EXPECT_EQ(batch.shape, (Shape{2, 1, 3}));
  EXPECT_THAT(values_in(batch), ElementsAre(11, 23, 35, 12, 24, 36));
  layer.backward(matrix_of(Values(6, 1), batch.shape));
  EXPECT_THAT(gradient_of(layer.parameters()[0]), ElementsAre(2, 0, 1, 1, 2, 0));
  EXPECT_THAT(gradient_of(layer.parameters()[1]), ElementsAre(3, 2, 3));
  layer.zero_gradients();
  for (const Parameter& parameter : layer.parameters())
    EXPECT_THAT(gradient_of(parameter), testing::Each(0));
  EXPECT_EQ(nn::Linear(context(), 2, 3, nn::Given{weight}).parameters().size(), 1);
}

TEST(Layers, LinearStartsAsZerosOrSeededAndUniformWithinItsBound) {
  for (const Parameter& parameter : nn::Linear(context(), 3, 2, nn::Zeros{}).parameters())
    EXPECT_THAT(value_of(parameter), testing::Each(0));
  const auto seeded = [](std::uint64_t seed) {
    return nn::Linear(context(), 16, 2000, nn::Kaiming{seed}).parameters();
  };
  for (const std::size_t index : {0, 1}) {
    const Values values = value_of(seeded(1)[index]);
    EXPECT_EQ(values, value_of(seeded(1)[index]));
    EXPECT_NE(values, value_of(seeded(2)[index]));
    const auto [lowest, highest] = std::ranges::minmax(values);
    EXPECT_TRUE(lowest >= -0.25 && lowest < -0.245 && highest > 0.245 && highest <= 0.25);
    EXPECT_NEAR(norm_of(values) / std::sqrt(values.size()), 0.25 / std::numbers::sqrt3, 0.005);
  }
}

TEST(Layers, ASumOfLossesIsNotDivided) {
  nn::MeanSquaredError loss(context(), nn::Total::sum);
  loss.set_target(tensor_of({1, 1}));
  EXPECT_THAT(values_in(loss.forward(tensor_of({4, 5}), Mode::training)), ElementsAre(25));
  EXPECT_THAT(values_in(loss.backward(tensor_of({0.5}))), ElementsAre(3, 4));
}

TEST(Layers, BackwardNeedsATrainingForwardPassEachTime) {
  nn::Linear linear(context(), 1, 1, nn::Zeros{});
  nn::ReLU relu(context());
  nn::Sequential empty(context());
  nn::Residual residual(context());
  residual.add<nn::GELU>();
  nn::MeanSquaredError loss(context());
  const Tensor one = tensor_of({1});
  EXPECT_THAT([&] { loss.forward(one, Mode::inference); }, throws<UsageError>("set_target"));
  loss.set_target(one);
  for (nn::Layer* layer :
       std::initializer_list<nn::Layer*>{&linear, &relu, &empty, &residual, &loss}) {
    const auto backward = [&] { layer->backward(one); };
    EXPECT_THAT(backward, throws<UsageError>("training forward"));
    layer->forward(one, Mode::inference);
    EXPECT_THAT(backward, throws<UsageError>("training forward"));
    layer->forward(one, Mode::training);
    backward();
    EXPECT_THAT(backward, throws<UsageError>("training forward"));
  }
}

TEST(Layers, RefuseWhatDoesNotFit) {
  nn::Sequential model(context());
  model.add<nn::Linear>(2, 3, nn::Zeros{});
  const auto forward = [](nn::Layer& layer, const Tensor& input) {
    return [&layer, input] { layer.forward(input, Mode::training); };
  };
  EXPECT_THAT(forward(model, tensor_of({1, 2, 3})), throws<MismatchError>("the last 2"));
  EXPECT_THAT(forward(model, tensor_of({1, 2}, DType::bf16)),
              throws<MismatchError>("the input is bf16, and the layer fp32"));
  EXPECT_THAT(forward(model, context().empty({0, 2})), throws<TensorError>("empty"));
  forward(model, tensor_of({1, 2}))();
  EXPECT_THAT([&] { model.backward(tensor_of({1})); },
              throws<MismatchError>("the output was fp32 [3]"));
  model.backward(tensor_of({1, 2, 3}));
  EXPECT_THAT([&] { model.add(std::make_unique<nn::ReLU>(Context::cpu(1))); },
              throws<DeviceError>("another context"));
  EXPECT_THAT([&] { model.add<nn::Linear>(0, 1, nn::Zeros{}); }, throws<OptionError>("`inputs`"));
  EXPECT_THAT([&] { model.add<nn::Linear>(2, 2, nn::Given{floats({1})}); },
              throws<MismatchError>("1 values"));

  nn::CausalAttention attention(context(), 2);
  EXPECT_THAT(forward(attention, context().zeros({1, 9})),
              throws<MismatchError>("a multiple of 6"));
  nn::Embedding embedding(context(), 4, 2, 8, 1);
  const std::vector<std::int32_t> ids{0, 0, 0, 4};
  EXPECT_THAT(forward(embedding, view(ids, {2, 2})), throws<TensorError>("the id 4 is outside"));
  EXPECT_THAT(forward(embedding, view(ids, {3})),
              throws<MismatchError>("longer than the 2 positions"));
  nn::CrossEntropy loss(context());
  loss.set_target(view(ids));
  EXPECT_THAT(forward(loss, context().zeros({4, 4})),
              throws<MismatchError>("the label 4 is outside"));
  EXPECT_THAT(forward(loss, context().zeros({3, 5})), throws<MismatchError>("does not fit"));
}

/// Multiplies by one learned number, on the host.
class Gain final : public nn::Layer {
 public:
  using Layer::Layer;

  Tensor forward(const Tensor& input, Mode /*mode*/) override {
    input_ = values_in(input);
    return times_gain(input);
  }

  Tensor backward(const Tensor& output_grad) override {
    const Values grads = values_in(output_grad);
    fill(grad_, {std::inner_product(grads.begin(), grads.end(), input_.begin(),
                                    values_in(grad_).front())});
    return times_gain(output_grad);
  }

  std::vector<Parameter> parameters() const override { return {{"gain", gain_, grad_}}; }

 private:
  Tensor times_gain(const Tensor& tensor) const {
    Values values = values_in(tensor);
    for (double& value : values) value *= values_in(gain_).front();
    return matrix_of(values, tensor.shape);
  }

  Tensor gain_ = tensor_of({1});
  Tensor grad_ = tensor_of({0});
  Values input_;
};

TEST(Layers, ALayerOfTheCallersTrainsBesideTheOthers) {
  nn::Sequential model(context());
  model.add<nn::ReLU>();
  model.add<Gain>();
  nn::MeanSquaredError loss(context());
  loss.set_target(tensor_of({0, 3, 6}));
  ShardedAdamW optimizer(shared_world(), model.parameters(),
                         {.adamw = {.lr = 0.5, .beta1 = 0, .beta2 = 0, .weight_decay = 0}});
  for (int step = 0; step < 4; ++step) {
    loss.forward(model.forward(tensor_of({-1, 1, 2}), Mode::training), Mode::training);
    model.zero_gradients();
    model.backward(loss.backward(optimizer.loss_scale()));
    EXPECT_NEAR(optimizer.step().grad_norm(), 10.0 / 3 * (2 - 0.5 * step), 1e-5);
  }
  EXPECT_NEAR(values_in(optimizer.weight(optimizer.id_of("1.gain"))).front(), 3, 1e-5);
}

}  // namespace
}  // namespace lockstep::test
