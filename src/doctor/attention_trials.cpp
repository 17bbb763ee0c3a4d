#include "doctor/kernel_trials.hpp"
#include "doctor/trial_inputs.hpp"

namespace lockstep::doctor {
namespace {

struct AttentionOracle {
  Index heads, size, group;
  Values qkv, output_grad;
  std::vector<std::int32_t> positions;
  Index seq_len, window;
  DropoutMask dropout;
  Values output = Values(output_grad.size());
  Values qkv_grad = Values(qkv.size());

  void add_query(Index row, Index head) {
    const Index width = heads * size;
    const Index first = std::max(row - positions[row], window > 0 ? row + 1 - window : 0);
    const auto kept = [&](Index j) {
      return dropout_factor(dropout, row * heads + head, (first + j) % seq_len);
    };
    const auto at = [&](Index token, Index part) {
      const Index start = token * (width + 2 * width / group);
      if (part == 0) return start + head * size;
      return start + width + (part - 1) * width / group + head / group * size;
    };
    const Index out = row * width + head * size;
    const double scale = 1 / std::sqrt(size);
    Values scores(row - first + 1);
    Values grads(scores.size());
    for (Index j = 0; j < std::ssize(scores); ++j) {
      for (Index d = 0; d < size; ++d) {
        scores[j] += qkv[at(row, 0) + d] * qkv[at(first + j, 1) + d] * scale;
        grads[j] += kept(j) * output_grad[out + d] * qkv[at(first + j, 2) + d];
      }
    }
    const Values p = softmax(scores);
    double mean = 0;
    for (Index j = 0; j < std::ssize(p); ++j) mean += p[j] * grads[j];
    for (Index j = 0; j < std::ssize(p); ++j) {
      const double score_grad = p[j] * (grads[j] - mean) * scale;
      for (Index d = 0; d < size; ++d) {
        output[out + d] += kept(j) * p[j] * qkv[at(first + j, 2) + d];
        qkv_grad[at(row, 0) + d] += score_grad * qkv[at(first + j, 1) + d];
        qkv_grad[at(first + j, 1) + d] += score_grad * qkv[at(row, 0) + d];
        qkv_grad[at(first + j, 2) + d] += kept(j) * p[j] * output_grad[out + d];
      }
    }
  }
};

/// Both passes, over two random sequences.
AttentionBackwardArgs run_attention(const Backend& backend, DType dtype, const AttentionCase& shape,
                                    const PackedRows& packed, Trial& trial) {
  const Index rows = 2 * shape.seq_len;
  const Index width = shape.heads * shape.head_size;
  const Index qkv_width = width + 2 * width / shape.group_size;
  const AttentionArgs args{shape.seq_len,
                           shape.heads,
                           trial.random(dtype, rows, qkv_width),
                           trial.blank(dtype, rows, width),
                           trial.blank(DType::fp32, rows, shape.heads),
                           packed.on(trial),
                           shape.window,
                           {shape.dropout, 99, 1000}};
  const AttentionBackwardArgs back{args, trial.random(dtype, rows, width),
                                   trial.blank(dtype, rows, qkv_width)};
  backend.model_ops->attention(args, trial.stream());
  backend.model_ops->attention_backward(back, trial.stream());
  return back;
}

}  // namespace

std::string try_attention_twice(const Backend& backend, DType dtype, const AttentionCase& shape) {
  Trial trial = trial_on(backend);
  const PackedRows packed(2 * shape.seq_len, shape.seq_len, shape.document_lengths);
  AttentionBackwardArgs back = run_attention(backend, dtype, shape, packed, trial);
  const Values first = trial.read(back.qkv_grad);
  back.qkv_grad = trial.blank(dtype, back.qkv_grad.rows, back.qkv_grad.cols);
  backend.model_ops->attention_backward(back, trial.stream());
  trial.expect_exactly("the second run's gradient", back.qkv_grad, first);
  return trial.fault();
}

std::string try_attention(const Backend& backend, DType dtype, const AttentionCase& shape) {
  Trial trial = trial_on(backend);
  const PackedRows packed(2 * shape.seq_len, shape.seq_len, shape.document_lengths);
  const AttentionBackwardArgs back = run_attention(backend, dtype, shape, packed, trial);
  const AttentionArgs& args = back.forward;
  AttentionOracle oracle{shape.heads,
                         shape.head_size,
                         shape.group_size,
                         trial.read(args.qkv),
                         trial.read(back.output_grad),
                         packed.positions,
                         shape.seq_len,
                         shape.window,
                         args.dropout};
  for (Index task = 0; task < args.qkv.rows * shape.heads; ++task)
    oracle.add_query(task / shape.heads, task % shape.heads);
  // A rounded probability meets values of up to 4, and in backward sums of a few such.
  const double inside = shape.rounds_inside ? 4 * rounding_of(dtype) : 0;
  trial.expect("the output", args.output, oracle.output, kNoise + inside);
  // Backward may read the output as it was stored, so that rounding comes in once more. Dropout
  // makes that output larger.
  trial.expect("the gradient", back.qkv_grad, oracle.qkv_grad,
               1e-5 + 4 * rounding_of(dtype) / (1 - shape.dropout) + 2 * inside);
  return trial.fault();
}

}  // namespace lockstep::doctor
