#include "model/layers/cross_entropy_head.hpp"

#include <algorithm>

namespace lockstep {

namespace {

TensorView with_padding_rows(TensorView table) {
  return table.row_range({0, CrossEntropyHead::padded(table.rows)});
}

TensorView with_padding_columns(TensorView logits) {
  return logits.column_range({0, logits.stride()});
}

}  // namespace

CrossEntropyHead::CrossEntropyHead(ParamList& params, ParamId table) : table_(table) {
  params.pad(table, padded(params.specs()[table].shape.front()));
}

Index CrossEntropyHead::chunk_rows(Index vocabulary, Index logit_elements, Index most_tokens) {
  constexpr Index kTileRows = 64;
  const Index fitting = std::max<Index>(1, logit_elements / vocabulary);
  const Index step = fitting < kTileRows ? 1 : kTileRows;
  const Index chunks = ceil_div(most_tokens, fitting / step * step);
  return std::min(round_up(ceil_div(most_tokens, chunks), step), most_tokens);
}

Index CrossEntropyHead::chunk_rows(const ForwardContext& context) const {
  const Index vocabulary = context.parameters.shape(table_).front();
  return chunk_rows(vocabulary, context.logit_elements, context.most_tokens);
}

Activation CrossEntropyHead::logits(const ForwardContext& context, TensorView input) const {
  const WeightLease lease = context.parameters.acquire(table_);
  const TensorView table = lease.view();
  Activation output =
      context.pool.take(context.dtype, input.rows, padded(table.rows), chunk_rows(context));
  context.ops.matmul(
      {.a = input, .b = with_padding_rows(table), .transpose_b = true, .c = output.view},
      context.stream);
  output.view = output.view.column_range({0, table.rows});
  return output;
}

Activation CrossEntropyHead::forward(const ForwardContext& context, Activation input) {
  if (context.saves_for_backward) input_grad_ = context.activation(input.view.cols);
  const WeightLease table = context.parameters.acquire(table_);
  const Index rows_at_once = chunk_rows(context);
  for (Index chunk = 0; chunk < ceil_div(input.view.rows, rows_at_once); ++chunk) {
    const Range rows = piece_of({0, input.view.rows}, rows_at_once, chunk);
    const Activation scores = logits(context, input.view.row_range(rows));
    context.ops.cross_entropy({.logits = scores.view,
                               .targets = context.batch.targets + rows.begin,
                               .tally = context.objective.tally,
                               .loss_scale = context.objective.loss_scale,
                               .token_weight = context.objective.token_weight},
                              context.stream);
    if (!context.saves_for_backward) continue;

    const TensorView logit_grads = with_padding_columns(scores.view);
    if (context.requires_grad(table_)) {
      const GradientSlot table_grad = context.gradient(table_);
      context.ops.matmul({.a = logit_grads,
                          .transpose_a = true,
                          .b = input.view.row_range(rows),
                          .c = with_padding_rows(table_grad.view),
                          .accumulate = table_grad.accumulate},
                         context.stream);
    }
    context.ops.matmul({.a = logit_grads,
                        .b = with_padding_rows(table.view()),
                        .c = input_grad_.view.row_range(rows)},
                       context.stream);
  }
  return {};
}

Activation CrossEntropyHead::backward(const ForwardContext& context, Activation /*output_grad*/) {
  Activation input_grad = context.restore(input_grad_);
  context.gradient_ready(table_);
  return input_grad;
}

}  // namespace lockstep
