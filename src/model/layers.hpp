#pragma once

#include <string>

#include "model/layer.hpp"
#include "model/param_list.hpp"

namespace lockstep {

/// The sum of each token's row and its position's. It reads the batch, and has no input.
class Embedding final : public Layer {
 public:
  Embedding(ParamId token_table, ParamId position_table)
      : token_table_(token_table), position_table_(position_table) {}

  Activation forward(const Pass& pass, Activation input) override;
  Activation backward(const Pass& pass, Activation output_grad) override;

 private:
  ParamId token_table_;
  ParamId position_table_;
};

/// x W + b. The weight is [inputs, outputs], as GPT-2's files have it.
class Linear final : public Layer {
 public:
  Linear(ParamList& params, const std::string& name, Index inputs, Index outputs, Init init);

  Activation forward(const Pass& pass, Activation input) override;
  Activation backward(const Pass& pass, Activation output_grad) override;

 private:
  ParamId weight_;
  ParamId bias_;
  Activation input_;
};

class LayerNorm final : public Layer {
 public:
  LayerNorm(ParamList& params, const std::string& name, Index width, float epsilon);

  Activation forward(const Pass& pass, Activation input) override;
  Activation backward(const Pass& pass, Activation output_grad) override;

 private:
  ParamId weight_;
  ParamId bias_;
  float epsilon_;
  Activation input_;
  Activation moments_;
};

class Gelu final : public Layer {
 public:
  Activation forward(const Pass& pass, Activation input) override;
  Activation backward(const Pass& pass, Activation output_grad) override;

 private:
  Activation input_;
};

/// From queries, keys and values side by side, to the heads' outputs side by side.
class CausalAttention final : public Layer {
 public:
  explicit CausalAttention(Index heads) : heads_(heads) {}

  Activation forward(const Pass& pass, Activation input) override;
  Activation backward(const Pass& pass, Activation output_grad) override;

 private:
  Index heads_;
  Activation qkv_;
  Activation output_;
  Activation log_sum_exp_;
};

}  // namespace lockstep
