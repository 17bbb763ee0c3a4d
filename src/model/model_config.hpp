#pragma once

#include <cstdint>

#include "kernels/model_ops.hpp"

namespace lockstep {

/// The frequencies of rotary position embedding.
struct Rope {
  /// `linear` slows all of them by `factor`. `llama3` slows those that turn less than
  /// `low_freq_factor` times over `original_context`, leaves those that turn more than
  /// `high_freq_factor` times, and blends those between.
  enum class Scaling : std::uint8_t { none, linear, llama3 };

  double theta = 10000;
  Scaling scaling = Scaling::none;
  double factor = 1;
  double low_freq_factor = 0;
  double high_freq_factor = 0;
  Index original_context = 0;

  bool operator==(const Rope&) const = default;
};

/// Qwen2 is a Llama with biases on its queries, keys and values.
enum class Family : std::uint8_t { gpt2, llama };

/// All that decides what a model computes. The defaults are those of GPT-2 124M.
struct ModelConfig {
  Family family = Family::gpt2;
  Index layers = 12;
  Index heads = 12;
  Index width = 768;
  Index context = 1024;
  Index vocabulary = 50257;
  Index mlp_width = 4 * width;
  double norm_epsilon = 1e-5;
  double init_deviation = 0.02;
  bool tied_head = true;

  // Only a Llama can differ in these.
  Index kv_heads = heads;
  Index head_size = width / heads;
  bool qkv_bias = true;
  bool output_bias = true;
  bool mlp_bias = true;
  /// Its row of the embedding gets no gradient, except as a tied head.
  Token padding_token = -1;
  Rope rope{};

  Index qkv_width() const { return (heads + 2 * kv_heads) * head_size; }
  /// Of the blocks' matrices and the head: those that each token is multiplied by.
  double matrix_elements() const {
    const Index block_rows =
        qkv_width() + heads * head_size + (family == Family::gpt2 ? 2 : 3) * mlp_width;
    return static_cast<double>(layers * block_rows + vocabulary) * static_cast<double>(width);
  }
  bool operator==(const ModelConfig&) const = default;
};

}  // namespace lockstep
