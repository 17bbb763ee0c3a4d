#include "model/layers/attention.hpp"

#include <utility>

namespace lockstep {
namespace {

TensorView in_rows_of(Index cols, const Activation& dense) {
  return {dense.view.data, dense.view.dtype, dense.view.size() / cols, cols};
}

}  // namespace

AttentionArgs CausalAttention::args_for(const ForwardContext& context, TensorView qkv,
                                        TensorView output, TensorView log_sum_exp) const {
  return {.seq_len = context.first_position() + context.batch.seq_len,
          .heads = heads_,
          .qkv = qkv,
          .output = output,
          .log_sum_exp = log_sum_exp,
          .documents = context.batch.documents,
          .window = window_,
          .dropout = context.mask_for(dropout_, heads_),
          .first_query = context.first_position()};
}

void CausalAttention::attend_with_cache(const ForwardContext& context, TensorView qkv,
                                        TensorView output) const {
  const Range fresh{context.first_position(), context.first_position() + qkv.rows};
  const auto take = [&](DType dtype, Index cols) {
    return context.pool.take(dtype, fresh.end, cols, context.most_tokens);
  };
  Activation& seen = context.cache->by_layer[this];
  if (!seen.memory) seen = take(qkv.dtype, qkv.cols);
  const Activation outputs = take(output.dtype, output.cols);
  const Activation log_sum_exp = take(DType::fp32, heads_);
  context.stream.copy(seen.view.row_range(fresh).data, qkv.data, qkv.bytes());
  context.ops.attention(
      args_for(context, seen.view.row_range({0, fresh.end}), outputs.view, log_sum_exp.view),
      context.stream);
  context.stream.copy(output.data, outputs.view.row_range(fresh).data, output.bytes());
}

Activation CausalAttention::forward(const ForwardContext& context, Activation input) {
  Activation output = context.activation(input.view.cols / (heads_ + 2 * kv_heads_) * heads_);
  if (context.cache != nullptr) {
    attend_with_cache(context, input.view, output.view);
    return output;
  }
  const Activation log_sum_exp = context.activation(heads_, DType::fp32);
  context.ops.attention(args_for(context, input.view, output.view, log_sum_exp.view),
                        context.stream);
  context.keep(qkv_, input);
  context.keep(output_, output);
  context.keep(log_sum_exp_, log_sum_exp);
  return output;
}

Activation CausalAttention::backward(const ForwardContext& context, Activation output_grad) {
  const Activation qkv = context.restore(qkv_);
  const Activation output = context.restore(output_);
  const Activation log_sum_exp = context.restore(log_sum_exp_);
  Activation qkv_grad = context.activation(qkv.view.cols);
  context.ops.attention_backward(
      {args_for(context, qkv.view, output.view, log_sum_exp.view), output_grad.view, qkv_grad.view},
      context.stream);
  return qkv_grad;
}

Activation HeadNorm::heads_of(const ForwardContext& context, TensorView tokens) const {
  Activation heads = context.activation(columns_.size());
  context.ops.scale({tokens.column_range(columns_), heads.view}, context.stream);
  return heads;
}

Activation HeadNorm::with_heads(const ForwardContext& context, Activation tokens,
                                TensorView heads) const {
  Activation result = context.writable(std::move(tokens));
  context.ops.scale({heads, result.view.column_range(columns_)}, context.stream);
  return result;
}

Activation HeadNorm::forward(const ForwardContext& context, Activation input) {
  const Activation heads = heads_of(context, input.view);
  const Activation normed = context.activation(columns_.size());
  const Activation moments = context.activation(2 * columns_.size() / head_size_, DType::fp32);
  const WeightLease weight = context.parameters.acquire(weight_);
  context.ops.layer_norm({.kind = Norm::rms,
                          .input = in_rows_of(head_size_, heads),
                          .weight = weight.view(),
                          .bias = {},
                          .epsilon = epsilon_,
                          .output = in_rows_of(head_size_, normed),
                          .moments = in_rows_of(2, moments)},
                         context.stream);
  context.keep(heads_, heads);
  context.keep(moments_, moments);
  return with_heads(context, std::move(input), normed.view);
}

Activation HeadNorm::backward(const ForwardContext& context, Activation output_grad) {
  const Activation heads = context.restore(heads_);
  const Activation moments = context.restore(moments_);
  const Activation normed_grad = heads_of(context, output_grad.view);
  const Activation heads_grad = context.activation(columns_.size());
  const WeightLease weight = context.parameters.acquire(weight_);
  context.ops.layer_norm_backward({.kind = Norm::rms,
                                   .input = in_rows_of(head_size_, heads),
                                   .weight = weight.view(),
                                   .moments = in_rows_of(2, moments),
                                   .output_grad = in_rows_of(head_size_, normed_grad),
                                   .input_grad = in_rows_of(head_size_, heads_grad),
                                   .weight_grad = context.gradient(weight_),
                                   .bias_grad = {}},
                                  context.stream);
  context.gradient_ready(weight_);
  return with_heads(context, std::move(output_grad), heads_grad.view);
}

}  // namespace lockstep
