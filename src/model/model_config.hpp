#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "kernels/model_ops.hpp"
#include "lockstep/rope.hpp"
#include "model/tuning.hpp"

namespace lockstep {

/// All that decides what a model computes. The defaults are those of GPT-2 124M.
struct ModelConfig {
  /// Names its ModelFamily.
  std::string_view model_type = "gpt2";
  Index layers = 12;
  Index heads = 12;
  Index width = 768;
  Index context = 1024;
  Index vocabulary = 50257;
  Index mlp_width = 4 * width;
  double norm_epsilon = 1e-5;
  double init_deviation = 0.02;
  bool tied_head = true;

  // A GPT-2 cannot differ in these.
  Index kv_heads = heads;
  Index head_size = width / heads;
  bool qkv_bias = true;
  bool output_bias = true;
  bool mlp_bias = true;
  /// Its row of the embedding gets no gradient, except as a tied head.
  Token padding_token = -1;
  bool gated_mlp = false;
  /// With none, it has a table of positions.
  std::optional<Rope> rope{};
  /// RMSNorm on each head of the queries and the keys.
  bool qk_norm = false;
  /// By layer, how many tokens attention sees, or 0 for all. Empty if no layer has a window.
  std::vector<Index> windows{};

  // These are a run's, and no config's.
  DropoutRates dropout{};
  Lora lora{};

  Index window_of(Index layer) const { return windows.empty() ? 0 : windows[layer]; }
  Index qkv_width() const { return (heads + 2 * kv_heads) * head_size; }
  /// Of the blocks' matrices and the head: those that each token is multiplied by.
  double matrix_elements() const {
    const Index block_rows = qkv_width() + heads * head_size + (gated_mlp ? 3 : 2) * mlp_width;
    return static_cast<double>(layers * block_rows + vocabulary) * static_cast<double>(width);
  }
  bool operator==(const ModelConfig&) const = default;
};

}  // namespace lockstep
