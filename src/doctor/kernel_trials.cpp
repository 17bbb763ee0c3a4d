#include "doctor/kernel_trials.hpp"

#include <algorithm>
#include <cmath>
#include <complex>
#include <numbers>

#include "core/device_array.hpp"
#include "doctor/trial_inputs.hpp"

namespace lockstep::doctor {
namespace {

double gelu_of(double x) {
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

double gelu_slope_at(double x) { return (gelu_of(x + 0x1p-16) - gelu_of(x - 0x1p-16)) * 0x1p15; }

template <class Function>
Values mapped(Values values, const Function& function) {
  std::ranges::transform(values, values.begin(), function);
  return values;
}

MatmulArgs operands_of(const MatmulCase& t, DType dtype, DType c_dtype, Trial& trial) {
  const auto matrix = [&](DType type, Index rows, Index cols, bool transposed, bool padded) {
    if (transposed) std::swap(rows, cols);
    if (t.padded == Padded::none) return trial.random(type, rows, cols);
    return trial.tensor(type, rows, cols, small_integers(rows * cols, rows, 2),
                        padded ? round_up(cols + 1, 8) - cols : 0);
  };
  MatmulArgs args{.a = matrix(dtype, t.m, t.k, t.transpose_a, t.padded == Padded::a),
                  .transpose_a = t.transpose_a,
                  .b = matrix(dtype, t.k, t.n, t.transpose_b, false),
                  .transpose_b = t.transpose_b,
                  .bias = t.bias ? trial.random(dtype, 1, t.n) : TensorView{},
                  .c = matrix(c_dtype, t.m, t.n, false, t.padded == Padded::c),
                  .accumulate = t.ending == Ending::accumulate};
  if (!args.accumulate) args.c = trial.blank(c_dtype, t.m, t.n, args.c.padding);
  if (t.ending == Ending::addend) args.epilogue.addend = trial.random(c_dtype, t.m, t.n);
  if (t.ending == Ending::gelu) args.epilogue.gelu_output = trial.blank(c_dtype, t.m, t.n);
  if (t.ending == Ending::gelu_gradient) args.epilogue.gelu_input = trial.random(c_dtype, t.m, t.n);
  if (t.bias_grad) {
    const Index length = t.bias_grad == BiasGradient::Source::a ? t.m : t.n;
    const TensorView sums =
        args.accumulate ? trial.random(c_dtype, 1, length) : trial.blank(c_dtype, 1, length);
    args.bias_grad = {{sums, args.accumulate}, *t.bias_grad};
  }
  return args;
}

void expect_bias_gradient(const MatmulArgs& args, Values sums, Trial& trial) {
  const GradientSlot slot = args.bias_grad.slot;
  const Values terms = trial.read(args.bias_grad_source());
  Values fresh(sums.size());
  for (std::size_t i = 0; i < terms.size(); ++i) fresh[i % fresh.size()] += terms[i];
  Values noise;
  for (std::size_t i = 0; i < sums.size(); ++i) {
    sums[i] = (slot.accumulate ? sums[i] : 0) + fresh[i];
    // What is added may have been rounded first.
    noise.push_back(kProductNoise +
                    (slot.accumulate ? rounding_of(slot.view.dtype) * std::abs(fresh[i]) : 0));
  }
  trial.expect("the bias's gradient", slot.view, sums, noise);
}

Values product_of(const MatmulCase& t, const Values& a, const Values& b) {
  Values product(t.m * t.n);
  for (Index i = 0; i < t.m; ++i) {
    for (Index j = 0; j < t.n; ++j) {
      for (Index k = 0; k < t.k; ++k) {
        product[i * t.n + j] += a[t.transpose_a ? k * t.m + i : i * t.k + k] *
                                b[t.transpose_b ? j * t.k + k : k * t.n + j];
      }
    }
  }
  return product;
}

struct LayerNormOracle {
  Values weight, bias;
  double epsilon;
  /// 1 if the mean is taken out, or else 0.
  double centring;
  Values output{};
  Values input_grad{};
  Values weight_grad = Values(weight.size());
  Values bias_grad = Values(weight.size());

  void add_row(Values centred, const Values& grad) {
    const auto width = static_cast<double>(centred.size());
    double mean = 0;
    for (const double value : centred) mean += centring * value / width;
    for (double& value : centred) value -= mean;
    const double scale = 1 / std::sqrt(std::pow(norm_of(centred), 2) / width + epsilon);
    for (std::size_t i = 0; i < centred.size(); ++i) {
      output.push_back(centred[i] * scale * weight[i] + bias[i]);
      weight_grad[i] += grad[i] * centred[i] * scale;
      bias_grad[i] += grad[i];
      double sum = 0;  // Through the whole Jacobian.
      for (std::size_t j = 0; j < centred.size(); ++j) {
        sum += grad[j] * weight[j] * scale *
               ((i == j ? 1 : 0) - (centring + centred[i] * centred[j] * scale * scale) / width);
      }
      input_grad.push_back(sum);
    }
  }
};

}  // namespace

std::string try_matmul(const Backend& backend, DType dtype, DType c_dtype,
                       const MatmulCase& shape) {
  Trial trial = trial_on(backend);
  const MatmulArgs args = operands_of(shape, dtype, c_dtype, trial);
  Values sums = product_of(shape, trial.read(args.a), trial.read(args.b));
  Values start = trial.read(args.accumulate ? args.c : args.epilogue.addend);
  start.resize(sums.size());
  const Values bias = shape.bias ? trial.read(args.bias) : Values(shape.n);
  const Values earlier_bias_grad = trial.read(args.bias_grad.slot.view);
  backend.model_ops->matmul(args, trial.stream());
  if (shape.bias_grad) expect_bias_gradient(args, earlier_bias_grad, trial);

  Values noise;
  Values gelu_noise;
  const double rounding = rounding_of(c_dtype);
  for (Index i = 0; i < std::ssize(sums); ++i) {
    const double inside =
        shape.rounds_inside ? rounding * (std::abs(sums[i]) + std::abs(sums[i] + start[i])) : 0;
    sums[i] += start[i] + bias[i % shape.n];
    noise.push_back(kProductNoise + inside);
    // GELU may start from a rounded sum, and in 16 bits use a tanh that is no more exact than
    // those.
    gelu_noise.push_back(noise.back() + 4 * rounding * std::abs(sums[i]));
  }
  if (shape.ending == Ending::gelu_gradient) {
    const Values slopes = mapped(trial.read(args.epilogue.gelu_input), gelu_slope_at);
    std::ranges::transform(sums, slopes, sums.begin(), std::multiplies{});
    trial.expect("the matmul times GELU's slope", args.c, sums, gelu_noise);
  } else {
    trial.expect("the matmul", args.c, sums, noise);
  }
  if (shape.ending == Ending::gelu) {
    trial.expect("the matmul's GELU", args.epilogue.gelu_output, mapped(sums, gelu_of), gelu_noise);
  }
  return trial.fault();
}

std::string try_gelu(const Backend& backend, DType dtype) {
  Trial trial = trial_on(backend);
  Values xs = random_values(1001, 1, dtype, 3);
  xs.insert(xs.end(), {0, 16, -16, 32768, -32768, kNan});
  const Index count = std::ssize(xs);
  const TensorView input = trial.tensor(dtype, count, 1, xs);
  const TensorView output = trial.blank(dtype, count, 1);
  const TensorView grad = trial.blank(dtype, count, 1);
  // Multiplying by one gives GELU exact inputs.
  const TensorView one = trial.tensor(dtype, 1, 1, {1});
  backend.model_ops->matmul({.a = input,
                             .b = one,
                             .c = trial.blank(dtype, count, 1),
                             .epilogue = {.gelu_output = output}},
                            trial.stream());
  backend.model_ops->matmul({.a = trial.tensor(dtype, count, 1, Values(count, 2)),
                             .b = one,
                             .c = grad,
                             .epilogue = {.gelu_input = input}},
                            trial.stream());
  trial.expect("GELU", output, mapped(xs, gelu_of), kNoise);
  trial.expect("GELU's gradient", grad, mapped(xs, [](double x) { return 2 * gelu_slope_at(x); }),
               5e-6);
  return trial.fault();
}

std::string try_nonlinearities(const Backend& backend, DType dtype) {
  Trial trial = trial_on(backend);
  Values xs = random_values(1001, 1, dtype, 3);
  xs.insert(xs.end(), {0, 16, -16, kNan});
  const Index count = std::ssize(xs);
  const TensorView input = trial.tensor(dtype, 1, count, xs);
  const TensorView twos = trial.tensor(dtype, 1, count, Values(count, 2));
  const auto apply = [&](Nonlinearity function, TensorView output_grad) {
    const TensorView output = trial.blank(dtype, 1, count);
    backend.model_ops->nonlinearity({function, input, output, output_grad}, trial.stream());
    return output;
  };
  trial.expect("GELU", apply(Nonlinearity::gelu, {}), mapped(xs, gelu_of), kNoise);
  trial.expect("GELU's gradient", apply(Nonlinearity::gelu, twos),
               mapped(xs, [](double x) { return 2 * gelu_slope_at(x); }), 5e-6);
  trial.expect_exactly("ReLU", apply(Nonlinearity::relu, {}),
                       mapped(xs, [](double x) { return (x + std::abs(x)) / 2; }));
  trial.expect_exactly("ReLU's gradient", apply(Nonlinearity::relu, twos),
                       mapped(xs, [](double x) { return x > 0 || std::isnan(x) ? 2 : 0; }));
  return trial.fault();
}

std::string try_squared_error(const Backend& backend, DType dtype, Index size) {
  Trial trial = trial_on(backend);
  const Values prediction = random_values(size, 1, dtype);
  const Values target = random_values(size, 2);
  Values errors(size);
  std::ranges::transform(prediction, target, errors.begin(), std::minus{});
  const SquaredErrorArgs args{
      trial.tensor(dtype, 1, size, prediction), trial.tensor(DType::fp32, 1, size, target),
      trial.array<LossTally>({{5, 3}}), trial.array<float>({4}), trial.blank(dtype, 1, size)};
  const TensorView mean = trial.blank(DType::fp32, 1, 1);
  backend.model_ops->squared_error(args, trial.stream());
  backend.model_ops->tally_share({args.tally, nullptr, true, mean.as<float>()}, trial.stream());
  trial.expect("the mean", mean,
               {(5 + std::pow(norm_of(errors), 2)) / static_cast<double>(3 + size)}, kNoise);
  trial.expect("the gradient", args.grad, mapped(errors, [](double error) { return 8 * error; }),
               kNoise);
  return trial.fault();
}

std::string try_sums(const Backend& backend, DType dtype, Index rows, Index cols) {
  Trial trial = trial_on(backend);
  const Values values = small_integers(rows * cols, 1, 1);
  const TensorView input = trial.tensor(dtype, rows, cols, values);
  const TensorView sum = trial.blank(dtype, 1, cols);
  backend.model_ops->sum_rows(input, {sum, false}, trial.stream());
  backend.model_ops->sum_rows(trial.tensor(dtype, rows, cols, values, 8), {sum, true},
                              trial.stream());
  Values expected(cols);
  for (Index i = 0; i < std::ssize(values); ++i) expected[i % cols] += 2 * values[i];
  trial.expect_exactly("the sum of rows", sum, expected);

  const TensorView total = trial.tensor(dtype, rows, cols, Values(values.size(), 5));
  backend.model_ops->add(input, total, trial.stream());
  trial.expect_exactly("the sum of two tensors", total,
                       mapped(values, [](double x) { return x + 5; }));
  return trial.fault();
}

std::string try_scale(const Backend& backend, DType dtype, Index cols, float dropout) {
  constexpr Index kRows = 7;
  const DropoutMask mask{dropout, 1234567, Index{1} << 40};
  Trial trial = trial_on(backend);
  const TensorView input = trial.tensor(dtype, kRows, cols, small_integers(kRows * cols, 1), 8);
  const TensorView sums = trial.tensor(dtype, kRows, cols, small_integers(kRows * cols, 2), 16);
  const TensorView copy = trial.blank(dtype, kRows, cols, 3);
  const Values values = trial.read(input);
  Values expected = trial.read(sums);
  for (Index i = 0; i < kRows * cols; ++i)
    expected[i] += 3 * values[i] * dropout_factor(mask, i / cols, i % cols);
  backend.model_ops->scale({input, sums, 3, mask, sums}, trial.stream());
  backend.model_ops->scale({input, copy}, trial.stream());
  trial.expect("the sum", sums, expected, 10 * kNoise);
  trial.expect_exactly("the copy", copy, values);
  return trial.fault();
}

std::string try_swiglu(const Backend& backend, DType dtype, Index width) {
  constexpr Index kRows = 3;
  Trial trial = trial_on(backend);
  Values pairs = random_values(kRows * 2 * width, 1, dtype, 2);
  pairs[0] = -512;  // Its exponential overflows.
  pairs[2 * width] = kNan;
  const TensorView input = trial.tensor(dtype, kRows, 2 * width, pairs);
  const SwiGluArgs args{input, trial.blank(dtype, kRows, width)};
  const SwiGluArgs back{input, trial.blank(dtype, kRows, 2 * width),
                        trial.random(dtype, kRows, width)};
  backend.model_ops->swiglu(args, trial.stream());
  backend.model_ops->swiglu(back, trial.stream());

  const auto silu = [](double x) { return x / 2 * (1 + std::tanh(x / 2)); };
  const Values output_grad = trial.read(back.output_grad);
  Values output;
  Values grads(pairs.size());
  for (Index i = 0; i < kRows * width; ++i) {
    const Index gate = i / width * 2 * width + i % width;
    const double slope = (silu(pairs[gate] + 0x1p-16) - silu(pairs[gate] - 0x1p-16)) * 0x1p15;
    output.push_back(silu(pairs[gate]) * pairs[gate + width]);
    grads[gate] = output_grad[i] * slope * pairs[gate + width];
    grads[gate + width] = output_grad[i] * silu(pairs[gate]);
  }
  trial.expect("SwiGLU", args.output, output, kNoise);
  trial.expect("SwiGLU's gradient", back.output, grads, 5e-6);
  return trial.fault();
}

std::string try_rotation(const Backend& backend, DType dtype, Index head_size) {
  constexpr Index kSeqLen = 3;
  constexpr Index kRows = 2 * kSeqLen;
  const Index half = head_size / 2;
  Trial trial = trial_on(backend);
  const TensorView angles = trial.random(DType::fp32, kSeqLen + 1, head_size);
  const Values turns = trial.read(angles);
  for (const bool backward : {false, true}) {
    // The last of the three heads must stay as it is.
    const TensorView all = trial.random(dtype, kRows, 3 * head_size);
    Values expected = trial.read(all);
    backend.model_ops->rotate({kSeqLen, all.column_range({0, 2 * head_size}), angles, backward},
                              trial.stream());
    for (Index head = 0; head < 3 * kRows; ++head) {
      for (Index i = 0; i < half && head % 3 != 2; ++i) {
        double& x = expected[head * head_size + i];
        double& y = expected[head * head_size + half + i];
        const Index angle = head / 3 % kSeqLen * head_size + i;
        const std::complex turn{turns[angle], turns[angle + half]};
        const std::complex turned = std::complex{x, y} * (backward ? std::conj(turn) : turn);
        x = turned.real();
        y = turned.imag();
      }
    }
    trial.expect("the rotated heads", all, expected, kNoise);
  }
  return trial.fault();
}

std::string try_layer_norm(const Backend& backend, DType dtype, const NormCase& shape) {
  const auto [rows, cols, with_addend, is_rms, swaps_bias] = shape;
  const bool has_bias = is_rms == swaps_bias;
  Trial trial = trial_on(backend);
  const LayerNormArgs args{.kind = is_rms ? Norm::rms : Norm::layer,
                           .input = trial.random(dtype, rows, cols),
                           .weight = trial.random(dtype, 1, cols),
                           .bias = !has_bias ? TensorView{} : trial.random(dtype, 1, cols),
                           .epsilon = 0.25F,
                           .output = trial.blank(dtype, rows, cols),
                           .moments = trial.blank(DType::fp32, rows, 2)};
  const LayerNormBackwardArgs back{
      .kind = args.kind,
      .input = args.input,
      .weight = args.weight,
      .moments = args.moments,
      .output_grad = trial.random(dtype, rows, cols),
      .input_grad = trial.blank(dtype, rows, cols),
      .weight_grad = {trial.blank(DType::fp32, 1, cols), false},
      .bias_grad = {!has_bias ? TensorView{} : trial.tensor(dtype, 1, cols, Values(cols, 1)), true},
      .addend = with_addend ? trial.random(dtype, rows, cols) : TensorView{}};
  backend.model_ops->layer_norm(args, trial.stream());
  backend.model_ops->layer_norm_backward(back, trial.stream());

  LayerNormOracle oracle{trial.read(args.weight), !has_bias ? Values(cols) : trial.read(args.bias),
                         args.epsilon, is_rms ? 0.0 : 1.0};
  for (Index row = 0; row < rows; ++row) {
    oracle.add_row(trial.read(args.input.row_range({row, row + 1})),
                   trial.read(back.output_grad.row_range({row, row + 1})));
  }
  std::ranges::transform(oracle.input_grad, trial.read(back.addend), oracle.input_grad.begin(),
                         std::plus{});
  trial.expect("the output", args.output, oracle.output, kNoise);
  trial.expect("the input's gradient", back.input_grad, oracle.input_grad, kNoise);
  trial.expect("the weight's gradient", back.weight_grad.view, oracle.weight_grad, 1e-5);
  if (!has_bias) return trial.fault();
  trial.expect("the bias's gradient", back.bias_grad.view,
               mapped(oracle.bias_grad, [](double x) { return x + 1; }), 1e-5);
  return trial.fault();
}

std::string try_embedding(const Backend& backend, DType dtype, Index width) {
  constexpr Index kRows = 600;
  constexpr Index kSeqLen = 3;
  constexpr Index kVocabulary = 1000;
  Trial trial = trial_on(backend);
  // Adding 1 as often as the last token occurs would stall at 256 in bf16.
  std::vector<Token> tokens(kRows, kVocabulary - 1);
  for (Index i = 0; i < 88; ++i) tokens[i * 5] = static_cast<Token>(i * i % 31);
  const Values table = small_integers(kVocabulary * width, 1);
  const Values positions = small_integers((kSeqLen + 1) * width, 2);
  Values grads = small_integers(kRows * width, 3, 1);
  for (Index row = 0; row < kRows; ++row) grads[row * width] = 1;
  const EmbedArgs args{trial.array(tokens), kSeqLen, trial.tensor(dtype, kVocabulary, width, table),
                       trial.tensor(dtype, kSeqLen + 1, width, positions),
                       trial.blank(dtype, kRows, width)};
  backend.model_ops->embed(args, trial.stream());

  Values outputs;
  Values token_sums(table.size());
  Values position_sums(positions.size());
  for (Index row = 0; row < kRows; ++row) {
    for (Index i = 0; i < width; ++i) {
      outputs.push_back(table[tokens[row] * width + i] + positions[row % kSeqLen * width + i]);
      token_sums[tokens[row] * width + i] += grads[row * width + i];
      position_sums[row % kSeqLen * width + i] += grads[row * width + i];
    }
  }
  trial.expect_exactly("the output", args.output, outputs);

  const TensorView token_grad = trial.blank(dtype, kVocabulary, width);
  const TensorView position_grad = trial.blank(DType::fp32, kSeqLen + 1, width);
  for (const double passes : {1, 2}) {
    backend.model_ops->embed_backward({args.tokens,
                                       kSeqLen,
                                       trial.tensor(dtype, kRows, width, grads),
                                       {token_grad, passes > 1},
                                       {position_grad, passes > 1}},
                                      trial.stream());
    const auto so_far = [passes](double sum) { return passes * sum; };
    trial.expect_exactly("the tokens' gradient", token_grad, mapped(token_sums, so_far));
    trial.expect_exactly("the positions' gradient", position_grad, mapped(position_sums, so_far));
  }

  // With no positions, and with the common token as padding.
  backend.model_ops->embed({args.tokens, kSeqLen, args.token_table, {}, args.output},
                           trial.stream());
  backend.model_ops->embed_backward({args.tokens,
                                     kSeqLen,
                                     trial.tensor(dtype, kRows, width, grads),
                                     {token_grad, false},
                                     {},
                                     kVocabulary - 1},
                                    trial.stream());
  for (Index i = 0; i < kRows * width; ++i)
    outputs[i] = table[tokens[i / width] * width + i % width];
  std::fill_n(token_sums.rbegin(), width, 0);
  trial.expect_exactly("the tokens' rows", args.output, outputs);
  trial.expect_exactly("the gradient without padding", token_grad, token_sums);
  return trial.fault();
}

std::string try_packed_positions(const Backend& backend, DType dtype) {
  constexpr Index kSeqLen = 40;
  constexpr Index kRows = 3 * kSeqLen;
  constexpr Index kWidth = 18;
  Trial trial = trial_on(backend);
  const PackedRows packed(kRows, kSeqLen, {7, 1, 22});
  const Documents documents = packed.on(trial);
  const Token* tokens = trial.array(std::vector<Token>(kRows));
  const Values table = small_integers(kSeqLen * kWidth, 1);
  const Values grads = small_integers(kRows * kWidth, 2, 1);
  // Turning (1, 0) gives an angle's cosine and sine, which are a row of the table.
  Values units(kRows * kWidth);
  Values rows;
  Values sums(table.size());
  for (Index i = 0; i < kRows * kWidth; ++i) {
    const Index entry = packed.positions[i / kWidth] * kWidth + i % kWidth;
    units[i] = i % kWidth < kWidth / 2 ? 1 : 0;
    rows.push_back(table[entry]);
    sums[entry] += grads[i];
  }
  const TensorView output = trial.blank(dtype, kRows, kWidth);
  const TensorView table_grad = trial.blank(DType::fp32, kSeqLen, kWidth);
  const TensorView vectors = trial.tensor(dtype, kRows, kWidth, units);
  ModelOps& ops = *backend.model_ops;
  ops.embed({tokens, kSeqLen, trial.tensor(dtype, 1, kWidth, Values(kWidth)),
             trial.tensor(dtype, kSeqLen, kWidth, table), output, documents},
            trial.stream());
  ops.embed_backward({tokens,
                      kSeqLen,
                      trial.tensor(dtype, kRows, kWidth, grads),
                      {trial.blank(DType::fp32, 1, kWidth)},
                      {table_grad},
                      -1,
                      documents},
                     trial.stream());
  ops.rotate(
      {kSeqLen, vectors, trial.tensor(DType::fp32, kSeqLen, kWidth, table), false, documents},
      trial.stream());
  trial.expect_exactly("the positions' rows", output, rows);
  trial.expect_exactly("their gradient", table_grad, sums);
  trial.expect("the rotated vectors", vectors, rows, 0);
  return trial.fault();
}

std::string try_cross_entropy(const Backend& backend, DType dtype, Index vocabulary,
                              Index padding) {
  Trial trial = trial_on(backend);
  const std::vector<Token> targets{0, kIgnoredTarget, static_cast<Token>(vocabulary - 1), 17};
  Values scores = random_values(4 * vocabulary, 1, dtype, 4);
  scores[vocabulary] = kNan;
  std::fill_n(scores.begin() + 2 * vocabulary, 16, -kInf);
  scores[3 * vocabulary] = 1024;  // Its exponential overflows.
  Values grads;
  double loss = 1024 - scores[3 * vocabulary + 17];
  for (Index row = 0; row < 4; ++row) {
    const auto first = scores.begin() + row * vocabulary;
    Values shares = row == 1 ? Values(vocabulary) : softmax({first, first + vocabulary});
    if (row % 2 == 0) loss -= std::log(shares[targets[row]]);
    if (row != 1) shares[targets[row]] -= 1;
    for (const double share : shares) grads.push_back(4 * share);
  }

  const CrossEntropyArgs args{trial.tensor(dtype, 4, vocabulary, scores, padding),
                              trial.array(targets), trial.array<LossTally>({{}})};
  backend.model_ops->cross_entropy(args, trial.stream());
  trial.expect_exactly("the logits of an evaluation", args.logits, scores);
  backend.model_ops->cross_entropy(
      {args.logits, args.targets, args.tally, trial.array<float>({16}), 0.25F}, trial.stream());
  const LossTally tally = download(trial.stream(), args.tally, 1).front();
  trial.expect_number("the loss", tally.loss, 2 * loss, 3e-4);
  trial.expect_number("the count of tokens", tally.count, 6, 0);
  trial.expect("the gradient", args.logits, grads, kNoise);
  return trial.fault();
}

}  // namespace lockstep::doctor
