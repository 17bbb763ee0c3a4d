#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <variant>
#include <vector>

#include "lockstep/context.hpp"
#include "lockstep/parameter.hpp"

// Layers with an explicit backward pass. The last dimension of a tensor holds the features, and any
// before it the batch.

namespace lockstep::nn {

enum class Mode : std::uint8_t { inference, training };

/// A layer or loss of your own overrides forward() and backward(), and parameters() if it has any.
/// It must not write to its arguments, which a Residual uses again.
class Layer {
 public:
  explicit Layer(Context context) : context_(std::move(context)) {}
  Layer(const Layer&) = delete;
  Layer& operator=(const Layer&) = delete;
  virtual ~Layer() = default;

  /// After a training pass, its input and output must stay as they are until backward(). An
  /// inference pass in between must not disturb that.
  virtual Tensor forward(const Tensor& input, Mode mode) = 0;
  /// Once after each training pass. Adds to the parameters' gradients, and returns the input's,
  /// or Tensor{} if that can have none.
  virtual Tensor backward(const Tensor& output_grad) = 0;
  /// Their memory lasts as long as the layer. They are Tensors, which the layer uses without asking
  /// the optimizer, so Options::defer_gather must be off. The layers below have fp32 gradients.
  virtual std::vector<Parameter> parameters() const { return {}; }

  void zero_gradients() const;
  const Context& context() const { return context_; }

 protected:
  Layer(Layer&&) noexcept = default;

 private:
  Context context_;
};

/// Layers in a row. It names their parameters "0.weight", "0.bias", "2.weight" and so on, and lists
/// a tied one once.
class Sequential : public Layer {
 public:
  using Layer::Layer;

  /// Builds an L(context(), args...) at the end.
  template <class L, class... Args>
  L& add(Args&&... args) {
    return static_cast<L&>(add(std::make_unique<L>(context(), std::forward<Args>(args)...)));
  }
  Layer& add(std::unique_ptr<Layer> layer);

  Tensor forward(const Tensor& input, Mode mode) override;
  Tensor backward(const Tensor& output_grad) override;
  std::vector<Parameter> parameters() const override;

 private:
  std::vector<std::unique_ptr<Layer>> layers_;
  bool awaits_backward_ = false;
};

/// Adds its input to the output of its layers.
class Residual final : public Sequential {
 public:
  using Sequential::Sequential;

  Tensor forward(const Tensor& input, Mode mode) override;
  Tensor backward(const Tensor& output_grad) override;
};

class LayerCore;

/// The base of the layers below, which run Lockstep's kernels.
class BuiltInLayer : public Layer {
 public:
  BuiltInLayer(BuiltInLayer&&) noexcept;
  ~BuiltInLayer() override;

  Tensor forward(const Tensor& input, Mode mode) override;
  Tensor backward(const Tensor& output_grad) override;
  std::vector<Parameter> parameters() const override;

 private:
  friend class CausalAttention;
  friend class Embedding;
  friend class GELU;
  friend class LayerNorm;
  friend class Linear;
  friend class ReLU;
  explicit BuiltInLayer(const Context& context);
  LayerCore& core() const { return *core_; }

  std::unique_ptr<LayerCore> core_;
};

/// Uniform within 1 / sqrt(inputs), for the bias too.
struct Kaiming {
  std::uint64_t seed = 0;
};
struct Zeros {};
/// In host memory. With an empty bias, the layer has none.
struct Given {
  std::span<const float> weight{};
  std::span<const float> bias{};
};

/// x W' + b, where `weight` is [outputs, inputs] and `bias` is [outputs].
class Linear final : public BuiltInLayer {
 public:
  Linear(const Context& context, Index inputs, Index outputs,
         const std::variant<Kaiming, Zeros, Given>& init, DType dtype = DType::fp32);
  /// With no bias, and the very weight and gradient of another layer.
  Linear(const Context& context, const Parameter& tied);
};

class ReLU final : public BuiltInLayer {
 public:
  explicit ReLU(const Context& context);
};

/// In its tanh form.
class GELU final : public BuiltInLayer {
 public:
  explicit GELU(const Context& context);
};

/// `weight` starts as ones, and `bias` as zeros.
class LayerNorm final : public BuiltInLayer {
 public:
  LayerNorm(const Context& context, Index width, float epsilon = 1e-5F, DType dtype = DType::fp32);
};

/// From [..., tokens, 3 * width], the queries, keys and values side by side, to [..., tokens,
/// width].
class CausalAttention final : public BuiltInLayer {
 public:
  CausalAttention(const Context& context, Index heads);
};

/// From int32 ids [..., tokens] in host memory, where they can be checked, to [..., tokens, width]:
/// a row of `tokens` plus one of `positions`. Both start normal, with a deviation of 0.02.
class Embedding final : public BuiltInLayer {
 public:
  Embedding(const Context& context, Index vocabulary, Index positions, Index width,
            std::uint64_t seed, DType dtype = DType::fp32);

  Tensor forward(const Tensor& ids, Mode mode) override;
};

}  // namespace lockstep::nn
