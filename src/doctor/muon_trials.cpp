#include "doctor/muon_trials.hpp"

#include <algorithm>
#include <cmath>

namespace lockstep::doctor {
namespace {

/// Of `depth` terms, of which the first are at a and b.
double dot(const double* a, Index a_step, const double* b, Index b_step, Index depth) {
  double sum = 0;
  for (Index k = 0; k < depth; ++k) sum += a[k * a_step] * b[k * b_step];
  return sum;
}

/// element(matrix, row, column) for all of a batch.
template <class Element>
Values tabulate(MatrixBatch batch, const Element& element) {
  Values values(batch.count * batch.first.size());
  for (Index i = 0; i < std::ssize(values); ++i)
    values[i] = element(i / batch.first.size(), i / batch.first.cols % batch.first.rows,
                        i % batch.first.cols);
  return values;
}

TensorView all_of(MatrixBatch batch) {
  return flat_view(batch.first.data, batch.first.dtype, batch.count * batch.first.size());
}

}  // namespace

void try_orthogonalization(Trial& trial, OptimizerOps& ops, const MatricesCase& matrices) {
  const DType dtype = matrices.dtype;
  const Index rows = matrices.rows;
  const Index cols = matrices.cols;
  const Index count = matrices.count;
  const Index size = rows * cols;
  const Index edge = std::min(rows, cols);
  const auto blank = [&](DType type, Index height, Index width) {
    return MatrixBatch{{trial.blank(type, count * height, width).data, type, height, width}, count};
  };
  const MatrixBatch input{{trial.random(dtype, count * rows, cols).data, dtype, rows, cols}, count};
  const NewtonSchulzArgs args{.x = blank(dtype, rows, cols),
                              .next = blank(dtype, rows, cols),
                              .gram = blank(dtype, edge, edge),
                              .polynomial = blank(dtype, edge, edge),
                              .sums = blank(DType::fp32, edge, edge),
                              .panel_rows = 8};
  ops.normalize({input, args.x}, trial.stream());
  ops.newton_schulz(args, trial.stream());

  // Each result follows from the operands that it really had, none of which exceeds 4.
  constexpr double kSumNoise = 4e-6;
  const Values raw = trial.read(all_of(input));
  const Values x = trial.read(all_of(args.x));
  const Values gram = trial.read(all_of(args.gram));
  const Values polynomial = trial.read(all_of(args.polynomial));
  Values norms(count);
  for (Index m = 0; m < count; ++m)
    norms[m] = std::sqrt(dot(&raw[m * size], 1, &raw[m * size], 1, size));
  trial.expect("a normalized matrix", all_of(args.x),
               tabulate(args.x, [&](Index m, Index i,
                                    Index j) { return raw[m * size + i * cols + j] / norms[m]; }),
               kSumNoise);
  trial.expect("the Gram matrix", all_of(args.gram),
               tabulate(args.gram,
                        [&](Index m, Index i, Index j) {
                          const double* own = &x[m * size];
                          return rows > cols ? dot(own + i, cols, own + j, cols, rows)
                                             : dot(own + i * cols, 1, own + j * cols, 1, cols);
                        }),
               kSumNoise);
  trial.expect("its polynomial", all_of(args.polynomial),
               tabulate(args.gram,
                        [&](Index m, Index i, Index j) {
                          const double* own = &gram[m * edge * edge];
                          return (i == j ? 3.4445 : 0) - 4.7750 * own[i * edge + j] +
                                 2.0315 * dot(own + i * edge, 1, own + j, edge, edge);
                        }),
               kSumNoise);
  trial.expect("the next matrix", all_of(args.next),
               tabulate(args.next,
                        [&](Index m, Index i, Index j) {
                          const double* own = &x[m * size];
                          const double* factor = &polynomial[m * edge * edge];
                          return rows > cols ? dot(own + i * cols, 1, factor + j, edge, edge)
                                             : dot(factor + i * edge, 1, own + j, cols, edge);
                        }),
               kSumNoise);
}

void try_muon_passes(Trial& trial, OptimizerOps& ops, DType dtype, Index size) {
  GroupSettings settings{{.lr = 0.5, .weight_decay = 0.25}};
  settings.momentum = 0.75;
  // The second tensor gets no update.
  const UpdatePlan plan{
      trial.array(std::vector<StepFactors>{{.unscale = 4, .clip = 0.125, .rate = 0.5}}),
      trial.array(std::vector{settings}), 2, trial.array(std::vector<TensorOptions>(2)),
      trial.array(std::vector<std::uint64_t>{1, 0})};
  const TensorView gradient = trial.random(dtype, 1, size);
  const TensorView momentum = trial.random(DType::fp32, 1, size);
  const TensorView direction = trial.blank(dtype == DType::fp32 ? dtype : DType::bf16, 1, size);
  const TensorView weights = trial.random(dtype, 1, size);
  const TensorView master =
      dtype == DType::fp32 ? TensorView{} : trial.random(DType::fp32, 1, size);
  const Values g = trial.read(gradient);
  Values right_momentum = trial.read(momentum);
  Values right_weights = trial.read(master.is_given() ? master : weights);

  ops.muon_momentum({plan, 1, 0, gradient, momentum, direction}, trial.stream());
  trial.expect_exactly("the direction of a tensor with no update", direction, Values(size));
  ops.muon_momentum({plan, 0, 0, gradient, momentum, direction}, trial.stream());
  for (const std::int32_t tensor : {1, 0})
    ops.muon_update({plan, tensor, 100, 9, direction, weights, master}, trial.stream());

  const Values moves = trial.read(direction);
  Values right_direction(size);
  for (Index i = 0; i < size; ++i) {
    right_momentum[i] = 0.75 * right_momentum[i] + 0.25 * g[i] / 2;
    right_direction[i] = 0.75 * right_momentum[i] + 0.25 * g[i] / 2;
    right_weights[i] = right_weights[i] * (1 - 0.25 * 0.25) - 0.25 * 2 * moves[i];
  }
  constexpr double kStepNoise = 1e-6;
  trial.expect("the momentum", momentum, right_momentum, kStepNoise);
  trial.expect("the direction", direction, right_direction, kStepNoise);
  trial.expect("the weights", weights, right_weights, kStepNoise);
  if (master.is_given()) trial.expect("the masters", master, right_weights, kStepNoise);
}

}  // namespace lockstep::doctor
