#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "api/nn/layer_core.hpp"
#include "core/random.hpp"
#include "model/layers/attention.hpp"
#include "model/layers/layers.hpp"
#include "model/layers/linear.hpp"
#include "model/layers/rotary.hpp"

namespace lockstep::nn {
namespace {

void require_size(std::string_view name, Index size) {
  constexpr Index kLargest = Index{1} << 40;
  require<OptionError>(size > 0 && size <= kLargest, "`{}` must be from 1 to 2^40, not {}", name,
                       size);
}

void require_positive(std::string_view name, double value) {
  require<OptionError>(value > 0 && std::isfinite(value),
                       "`{}` must be positive and finite, not {}", name, value);
}

void require_heads(Index heads, Index kv_heads) {
  require_size("heads", heads);
  require_size("kv_heads", kv_heads);
  require<OptionError>(heads % kv_heads == 0, "`kv_heads` must divide the {} heads, and is {}",
                       heads, kv_heads);
}

void require_sound(const Rope& rope) {
  require_positive("theta", rope.theta);
  require_positive("factor", rope.factor);
  require<OptionError>(rope.scaling <= Rope::Scaling::yarn,
                       "`scaling` must be one of its named values");
  require<OptionError>(rope.scaling != Rope::Scaling::none || rope.factor == 1,
                       "`factor` needs a `scaling`");
  if (rope.scaling < Rope::Scaling::llama3) return;
  require_size("original_context", rope.original_context);
  if (rope.scaling == Rope::Scaling::yarn) {
    require<OptionError>(rope.theta > 1, "YaRN needs a `theta` above 1");
    require_positive("beta_fast", rope.beta_fast);
    require_positive("beta_slow", rope.beta_slow);
    require_positive("attention_factor", rope.attention_factor.value_or(1));
    return;
  }
  require_positive("low_freq_factor", rope.low_freq_factor);
  require<OptionError>(rope.high_freq_factor > rope.low_freq_factor,
                       "`high_freq_factor` must exceed `low_freq_factor`");
}

bool has_empty_bias(const std::variant<Kaiming, Zeros, Given>& init) {
  const Given* given = std::get_if<Given>(&init);
  return given != nullptr && given->bias.empty();
}

Initializer constant(float value) {
  return [value](Index /*first*/, std::span<float> values) { std::ranges::fill(values, value); };
}

Initializer uniform(const Random& random, double bound) {
  return [=](Index first, std::span<float> values) {
    for (float& value : values)
      value = static_cast<float>(bound * (2 * random.uniform(first++) - 1));
  };
}

Initializer copy_of(std::span<const float> given, const Shape& shape) {
  require<MismatchError>(std::ssize(given) == element_count(shape),
                         "{} values do not have the shape {}", given.size(), format_shape(shape));
  return [copy = std::vector(given.begin(), given.end())](Index first, std::span<float> values) {
    std::copy_n(copy.begin() + first, values.size(), values.begin());
  };
}

ParamId add_table(LayerCore& core, const std::string& name, const Shape& shape, Normal init,
                  DType dtype) {
  const Random random = Random(init.seed).fork(name);
  return core.own().add(name, shape, dtype, [=](Index first, std::span<float> values) {
    random.fill_normal(values, init.deviation, first);
  });
}

InputRule exactly(Index width, DType dtype) {
  return {.width = width, .is_multiple = false, .least_dimensions = 1, .dtype = dtype};
}

}  // namespace

BuiltInLayer::BuiltInLayer(const Context& context)
    : Layer(context), core_(std::make_unique<LayerCore>(context)) {}
BuiltInLayer::BuiltInLayer(BuiltInLayer&&) noexcept = default;
BuiltInLayer::~BuiltInLayer() = default;

Tensor BuiltInLayer::forward(const Tensor& input, Mode mode) { return core_->forward(input, mode); }
Tensor BuiltInLayer::backward(const Tensor& output_grad) { return core_->backward(output_grad); }
std::vector<Parameter> BuiltInLayer::parameters() const { return core_->own().allocated(); }

Linear::Linear(const Context& context, Index inputs, Index outputs,
               const std::variant<Kaiming, Zeros, Given>& init, DType dtype)
    : Linear(context, inputs, outputs, init, has_empty_bias(init) ? Bias::none : Bias::added,
             dtype) {}

Linear::Linear(const Context& context, Index inputs, Index outputs,
               const std::variant<Kaiming, Zeros, Given>& init, Bias bias, DType dtype)
    : BuiltInLayer(context) {
  require_size("inputs", inputs);
  require_size("outputs", outputs);
  const Given* given = std::get_if<Given>(&init);
  require<OptionError>(bias == Bias::added || given == nullptr || given->bias.empty(),
                       "`bias` is none, and a bias is given");
  const auto add = [&](const std::string& name, const Shape& shape,
                       std::span<const float> Given::* field) {
    if (given != nullptr)
      return core().own().add(name, shape, dtype, copy_of(given->*field, shape));
    const Kaiming* kaiming = std::get_if<Kaiming>(&init);
    return core().own().add(name, shape, dtype,
                            kaiming == nullptr
                                ? constant(0)
                                : uniform(Random(kaiming->seed).fork(name),
                                          1 / std::sqrt(static_cast<double>(inputs))));
  };
  const ParamId weight = add("weight", {outputs, inputs}, &Given::weight);
  Projection projection{weight};
  if (bias == Bias::added) projection.bias = add("bias", {outputs}, &Given::bias);
  core().set_layer(std::make_unique<lockstep::Linear>(projection), exactly(inputs, dtype));
}

Linear::Linear(const Context& context, const Parameter& tied) : BuiltInLayer(context) {
  const Tensor* value = std::get_if<Tensor>(&tied.value);
  const Tensor* grad = std::get_if<Tensor>(&tied.grad);
  if (value == nullptr || grad == nullptr)
    reject<TensorError>("a layer cannot be tied to {}, which is Flat or Lent", tied.name);
  TensorChecker checker(context);
  const TensorView matrix = checker.admit(*value, "the value of " + tied.name, Access::read);
  checker.admit(*grad, "the gradient of " + tied.name, Access::write);
  checker.require_apart();
  require<MismatchError>(value->shape.size() == 2 && matrix.size() > 0 &&
                             grad->shape == value->shape && grad->dtype == DType::fp32,
                         "{} must be a matrix, with an fp32 gradient of its shape", tied.name);
  Parameter weight = tied;
  weight.name = "weight";
  weight.uses = 1;
  core().set_layer(std::make_unique<lockstep::Linear>(Projection{core().own().add(weight)}),
                   exactly(matrix.cols, matrix.dtype));
}

ReLU::ReLU(const Context& context) : BuiltInLayer(context) {
  core().set_layer(std::make_unique<Nonlinear>(Nonlinearity::relu), {});
}

GELU::GELU(const Context& context) : BuiltInLayer(context) {
  core().set_layer(std::make_unique<Nonlinear>(Nonlinearity::gelu), {});
}

LayerNorm::LayerNorm(const Context& context, Index width, float epsilon, DType dtype)
    : BuiltInLayer(context) {
  require_size("width", width);
  require_positive("epsilon", epsilon);
  const ParamId weight = core().own().add("weight", {width}, dtype, constant(1));
  const ParamId bias = core().own().add("bias", {width}, dtype, constant(0));
  core().set_layer(std::make_unique<lockstep::LayerNorm>(Norm::layer, weight, bias, epsilon),
                   exactly(width, dtype));
}

RMSNorm::RMSNorm(const Context& context, Index width, float epsilon, DType dtype)
    : BuiltInLayer(context) {
  require_size("width", width);
  require_positive("epsilon", epsilon);
  const ParamId weight = core().own().add("weight", {width}, dtype, constant(1));
  core().set_layer(std::make_unique<lockstep::LayerNorm>(Norm::rms, weight, std::nullopt, epsilon),
                   exactly(width, dtype));
}

SwiGLU::SwiGLU(const Context& context) : BuiltInLayer(context) {
  core().set_layer(std::make_unique<SwiGlu>(), {.width = 2, .least_dimensions = 1});
}

Rotary::Rotary(const Context& context, Index heads, Index kv_heads, Index head_size,
               const Rope& rope)
    : BuiltInLayer(context) {
  require_heads(heads, kv_heads);
  require_size("head_size", head_size);
  require<OptionError>(head_size % 2 == 0, "`head_size` must be even, not {}", head_size);
  require_sound(rope);
  const Index width = element_count({heads + 2 * kv_heads, head_size});
  core().set_layer(
      std::make_unique<lockstep::Rotary>(std::make_shared<RotaryAngles>(rope, head_size),
                                         (heads + kv_heads) * head_size),
      {.width = width, .is_multiple = false, .least_dimensions = 2});
}

CausalAttention::CausalAttention(const Context& context, Index heads)
    : CausalAttention(context, heads, heads) {}

CausalAttention::CausalAttention(const Context& context, Index heads, Index kv_heads)
    : BuiltInLayer(context) {
  require_heads(heads, kv_heads);
  core().set_layer(std::make_unique<lockstep::CausalAttention>(heads, kv_heads),
                   {.width = heads + 2 * kv_heads, .least_dimensions = 2});
}

Embedding::Embedding(const Context& context, Index vocabulary, Index positions, Index width,
                     std::uint64_t seed, DType dtype)
    : BuiltInLayer(context), positions_(positions) {
  require_size("vocabulary", vocabulary);
  require_size("positions", positions);
  require_size("width", width);
  const ParamId token_table = add_table(core(), "tokens", {vocabulary, width}, {seed}, dtype);
  const ParamId position_table = add_table(core(), "positions", {positions, width}, {seed}, dtype);
  core().set_layer(std::make_unique<lockstep::Embedding>(token_table, position_table),
                   {.dtype = dtype});
}

Embedding::Embedding(const Context& context, Index vocabulary, Index width, Normal init,
                     DType dtype, std::optional<Index> padding_token)
    : BuiltInLayer(context) {
  require_size("vocabulary", vocabulary);
  require_size("width", width);
  require_positive("deviation", init.deviation);
  const Index padding = padding_token.value_or(0);
  require<OptionError>(padding >= 0 && padding < vocabulary && std::in_range<Token>(padding),
                       "`padding_token` {} is outside the vocabulary of {}", padding, vocabulary);
  core().set_layer(std::make_unique<lockstep::Embedding>(
                       add_table(core(), "tokens", {vocabulary, width}, init, dtype), std::nullopt,
                       static_cast<Token>(padding_token.value_or(-1))),
                   {.dtype = dtype});
}

Tensor Embedding::forward(const Tensor& ids, Mode mode) {
  const Index vocabulary = core().parameters().shape(0).front();
  const Index positions = positions_.value_or(std::numeric_limits<Index>::max());
  const std::vector<Token> tokens = read_ids(ids, "the input");
  for (const Token token : tokens) {
    require<TensorError>(token >= 0 && token < vocabulary,
                         "the id {} is outside the vocabulary of {}", token, vocabulary);
  }
  require<MismatchError>(matrix_view(ids).cols <= positions,
                         "a sequence of {} tokens is longer than the {} positions",
                         matrix_view(ids).cols, positions);
  return core().forward(ids.shape, tokens, mode);
}

}  // namespace lockstep::nn
