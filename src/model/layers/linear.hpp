#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "model/layers/layer.hpp"
#include "model/layers/lora.hpp"
#include "model/param_list.hpp"

namespace lockstep {

/// The parameters of x W + b.
struct Projection {
  /// PyTorch's weights are [outputs, inputs], and GPT-2's the other way round.
  enum class Layout : std::uint8_t { outputs_first, inputs_first };

  struct Spec {
    Index inputs;
    Index outputs;
    Init init{};
    bool has_bias = true;
    Layout layout = Layout::outputs_first;
  };

  /// As `name`.weight and `name`.bias.
  static Projection declare(ParamList& params, const std::string& name, const Spec& spec);
  /// Several for one Linear: all the weights and then all the biases, so that each kind can be
  /// adjacent in memory.
  static std::vector<Projection> declare_packed(
      ParamList& params, const std::vector<std::pair<std::string, Spec>>& parts);

  ParamId weight;
  std::optional<ParamId> bias{};
  Layout layout = Layout::outputs_first;
  std::optional<LoraMatrices> lora{};
};

/// One projection of its input, or several with their outputs side by side. Those that are
/// adjacent in memory share their matmuls, and stay separate parameters in all else.
class Linear final : public Layer {
 public:
  explicit Linear(const Projection& projection) : Linear(std::vector{projection}) {}
  explicit Linear(std::vector<Projection> projections);

  Activation forward(const ForwardContext& context, Activation input) override {
    return forward_with(context, input, {});
  }
  Activation backward(const ForwardContext& context, Activation output_grad) override {
    return backward_with(context, output_grad, {});
  }
  Activation forward_plus(const ForwardContext& context, Activation input,
                          const Activation& addend) override;

  /// With an epilogue on the output, or on the input's gradient. Only one projection can have one.
  Activation forward_with(const ForwardContext& context, const Activation& input,
                          const Epilogue& epilogue);
  Activation backward_with(const ForwardContext& context, const Activation& output_grad,
                           const Epilogue& epilogue);

  void prefetch(const ForwardContext& context) const override;
  Index outputs(const ForwardContext& context) const;

 private:
  /// Of the output.
  Range columns_of(const ForwardContext& context, Index projection) const;
  bool needs_input(const ForwardContext& context) const;

  std::vector<Projection> projections_;
  std::vector<LoraBranch> adapters_;
  Activation input_;
};

/// Two linear layers with GELU between them, which rides on their matmuls.
class GeluMlp final : public Layer {
 public:
  GeluMlp(const Projection& expand, const Projection& contract)
      : expand_(expand), contract_(contract) {}

  Activation forward(const ForwardContext& context, Activation input) override {
    return forward_plus(context, std::move(input), {});
  }
  Activation forward_plus(const ForwardContext& context, Activation input,
                          const Activation& addend) override;
  Activation backward(const ForwardContext& context, Activation output_grad) override;
  void prefetch(const ForwardContext& context) const override {
    expand_.prefetch(context);
    contract_.prefetch(context);
  }

 private:
  Linear expand_;
  Linear contract_;
  Activation gelu_input_;
};

}  // namespace lockstep
