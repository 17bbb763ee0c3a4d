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

Index CrossEntropyHead::chunk_rows(const Pass& pass) const {
  const Index vocabulary = pass.parameters.weight(table_).rows;
  return chunk_rows(vocabulary, pass.logit_elements, pass.most_tokens);
}

Activation CrossEntropyHead::logits(const Pass& pass, TensorView input) const {
  const TensorView table = pass.parameters.weight(table_);
  Activation output = pass.pool.take(pass.dtype, input.rows, padded(table.rows), chunk_rows(pass));
  pass.ops.matmul(
      {.a = input, .b = with_padding_rows(table), .transpose_b = true, .c = output.view},
      pass.stream);
  output.view = output.view.column_range({0, table.rows});
  return output;
}

Activation CrossEntropyHead::forward(const Pass& pass, Activation input) {
  if (pass.training) input_grad_ = pass.activation(input.view.cols);
  const Index rows_at_once = chunk_rows(pass);
  for (Index chunk = 0; chunk < ceil_div(input.view.rows, rows_at_once); ++chunk) {
    const Range rows = piece_of({0, input.view.rows}, rows_at_once, chunk);
    const Activation scores = logits(pass, input.view.row_range(rows));
    pass.ops.cross_entropy({.logits = scores.view,
                            .targets = pass.batch.targets + rows.begin,
                            .tally = pass.objective.tally,
                            .loss_scale = pass.objective.loss_scale,
                            .token_weight = pass.objective.token_weight},
                           pass.stream);
    if (!pass.training) continue;

    const GradientSlot table_grad = pass.parameters.gradient(table_);
    const TensorView logit_grads = with_padding_columns(scores.view);
    pass.ops.matmul({.a = logit_grads,
                     .transpose_a = true,
                     .b = input.view.row_range(rows),
                     .c = with_padding_rows(table_grad.view),
                     .accumulate = table_grad.accumulate},
                    pass.stream);
    pass.ops.matmul({.a = logit_grads,
                     .b = with_padding_rows(pass.parameters.weight(table_)),
                     .c = input_grad_.view.row_range(rows)},
                    pass.stream);
  }
  return {};
}

Activation CrossEntropyHead::backward(const Pass& pass, Activation /*output_grad*/) {
  Activation input_grad = pass.restore(input_grad_);
  pass.parameters.finish_gradient(table_);
  return input_grad;
}

}  // namespace lockstep
