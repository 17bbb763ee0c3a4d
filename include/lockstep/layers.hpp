#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <variant>
#include <vector>

#include "lockstep/context.hpp"
#include "lockstep/parameter.hpp"
#include "lockstep/rope.hpp"

// Layers with an explicit backward pass. The last dimension of a tensor holds the features, and any
// before it the batch.

namespace lockstep {
class ShardedAdamW;
}  // namespace lockstep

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

  /// In place of backward(), for a step's last micro-batch: calls `optimizer.finish_gradient()` as
  /// each layer is done, so that reduction overlaps the rest. It looks inside a Sequential or a
  /// Residual, and takes any other class, even one derived from those, as one layer.
  Tensor backward_and_reduce(const Tensor& output_grad, ShardedAdamW& optimizer);

  // For Options::zero 2 and 3, in place of parameters(). Built-in layers then take no memory of
  // their own, and lease their weights and gradients from the optimizer. Other classes keep theirs.

  /// Flat ones, with a unit for each layer of the outermost container.
  std::vector<Parameter> sharded_parameters() const;
  /// Collective, with an optimizer that was made from those, to which it gives their first values.
  /// The optimizer must then neither move nor end while the layers are in use. Each backward()
  /// finishes its gradients, and is one micro-batch; call zero_gradients() before each.
  void attach(ShardedAdamW& optimizer) const;

  void zero_gradients() const;
  const Context& context() const { return context_; }

 protected:
  Layer(Layer&&) noexcept = default;

 private:
  Context context_;
};

class ContainerCore;

/// Layers in a row. It names their parameters "0.weight", "0.bias", "2.weight" and so on, and lists
/// a tied one once.
class Sequential : public Layer {
 public:
  explicit Sequential(Context context);
  Sequential(Sequential&&) noexcept;
  ~Sequential() override;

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
  friend class Layer;
  friend struct Internals;
  friend class Residual;

  std::unique_ptr<ContainerCore> core_;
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
  friend struct Internals;
  friend class LayerNorm;
  friend class Linear;
  friend class ReLU;
  friend class RMSNorm;
  friend class Rotary;
  friend class SwiGLU;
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

enum class Bias : bool { none, added };

/// x W' + b, where `weight` is [outputs, inputs] and `bias` is [outputs].
class Linear final : public BuiltInLayer {
 public:
  Linear(const Context& context, Index inputs, Index outputs,
         const std::variant<Kaiming, Zeros, Given>& init, DType dtype = DType::fp32);
  Linear(const Context& context, Index inputs, Index outputs,
         const std::variant<Kaiming, Zeros, Given>& init, Bias bias, DType dtype = DType::fp32);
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

/// `weight` starts as ones.
class RMSNorm final : public BuiltInLayer {
 public:
  RMSNorm(const Context& context, Index width, float epsilon = 1e-6F, DType dtype = DType::fp32);
};

/// From [..., 2 * width], the gates and then the values, to silu(gate) * value.
class SwiGLU final : public BuiltInLayer {
 public:
  explicit SwiGLU(const Context& context);
};

/// Rotary position embedding, on the queries and keys of a CausalAttention's input. Element i of a
/// head turns with element i + head_size / 2, as in `transformers`.
class Rotary final : public BuiltInLayer {
 public:
  Rotary(const Context& context, Index heads, Index kv_heads, Index head_size,
         const Rope& rope = {});
};

/// From [..., tokens, 3 * width], the queries, keys and values side by side, to [..., tokens,
/// width].
class CausalAttention final : public BuiltInLayer {
 public:
  CausalAttention(const Context& context, Index heads);
  /// Grouped-query attention: keys and values have `kv_heads`, which must divide `heads`.
  CausalAttention(const Context& context, Index heads, Index kv_heads);
};

struct Normal {
  std::uint64_t seed = 0;
  double deviation = 0.02;
};

/// From int32 ids [..., tokens] in host memory, where they can be checked, to [..., tokens, width]:
/// a row of `tokens` plus one of `positions`. Both start normal, with a deviation of 0.02.
class Embedding final : public BuiltInLayer {
 public:
  Embedding(const Context& context, Index vocabulary, Index positions, Index width,
            std::uint64_t seed, DType dtype = DType::fp32);
  /// With no positions. The row of `padding_token` gets no gradient, as with PyTorch's
  /// `padding_idx`.
  Embedding(const Context& context, Index vocabulary, Index width, Normal init,
            DType dtype = DType::fp32, std::optional<Index> padding_token = {});

  Tensor forward(const Tensor& ids, Mode mode) override;

 private:
  std::optional<Index> positions_;
};

}  // namespace lockstep::nn
