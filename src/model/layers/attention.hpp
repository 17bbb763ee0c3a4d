#pragma once

#include <string>

#include "model/layers/layer.hpp"
#include "model/param_list.hpp"

namespace lockstep {

/// From queries, keys and values side by side, to the heads' outputs side by side.
class CausalAttention final : public Layer {
 public:
  explicit CausalAttention(Index heads) : CausalAttention(heads, heads) {}
  /// With a `window`, a token sees at most so many, itself included.
  CausalAttention(Index heads, Index kv_heads, Index window = 0, DropoutSite dropout = {})
      : heads_(heads), kv_heads_(kv_heads), window_(window), dropout_(dropout) {}

  Activation forward(const ForwardContext& context, Activation input) override;
  Activation backward(const ForwardContext& context, Activation output_grad) override;

 private:
  AttentionArgs args_for(const ForwardContext& context, TensorView qkv, TensorView output,
                         TensorView log_sum_exp) const;
  void attend_with_cache(const ForwardContext& context, TensorView qkv, TensorView output) const;

  Index heads_;
  Index kv_heads_;
  Index window_;
  DropoutSite dropout_;
  Activation qkv_;
  Activation output_;
  Activation log_sum_exp_;
};

/// RMSNorm on each head in some columns of its input, with one weight for all those heads.
class HeadNorm final : public Layer {
 public:
  HeadNorm(ParamList& params, const std::string& name, Range columns, Index head_size,
           float epsilon)
      : weight_(params.declare(name + ".weight", {head_size}, {.mean = 1})),
        columns_(columns),
        head_size_(head_size),
        epsilon_(epsilon) {}

  Activation forward(const ForwardContext& context, Activation input) override;
  Activation backward(const ForwardContext& context, Activation output_grad) override;
  void prefetch(const ForwardContext& context) const override { context.prefetch(weight_); }

 private:
  /// A dense copy of its columns.
  Activation heads_of(const ForwardContext& context, TensorView tokens) const;
  Activation with_heads(const ForwardContext& context, Activation tokens, TensorView heads) const;

  ParamId weight_;
  Range columns_;
  Index head_size_;
  float epsilon_;
  Activation heads_;
  Activation moments_;
};

}  // namespace lockstep
