// Attention one tile of scores at a time, with a running softmax; backward recomputes the tiles.
// A tile has a row per key and a column per query. Each lane thus follows one query, and the
// softmax needs no reduction across lanes. Tiles beyond the causal edge are never visited.

#include "kernels/cpu/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/attention.cpp"
#include <hwy/foreach_target.h>

#include <cmath>
#include <limits>
#include <utility>

#include "kernels/cpu/kernels.hpp"
#include "kernels/cpu/simd-inl.hpp"
#include "kernels/cpu/threads.hpp"
#include "kernels/cpu/tile_product-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

constexpr Index kQueries = kProductCols;
constexpr Index kKeys = 64;
constexpr float kMasked = -std::numeric_limits<float>::infinity();

using PerQuery = std::array<float, kQueries>;

/// One head of one sequence: moves its slices between the tensors and fp32 work space.
class Head {
 public:
  using enum AttentionArgs::Part;
  using Part = AttentionArgs::Part;

  /// Query heads are numbered sequence by sequence.
  Head(const AttentionArgs& args, Index number)
      : length(args.seq_len),
        size(args.head_size()),
        padded_size(round_up(size, kProductCols)),
        scale(1 / std::sqrt(static_cast<float>(size))),
        log_sum_exp(args.log_sum_exp.as<float>() + number * length),
        first_row_(number / args.heads * length),
        first_cols_{number % args.heads * size,
                    args.columns_of(key).begin + number % args.heads / args.group_size() * size,
                    args.columns_of(value).begin + number % args.heads / args.group_size() * size},
        // As much as backward takes: four panels by key, six by query, and two tiles.
        free_space_(
            thread_scratch((4 * length + 6 * kQueries) * padded_size + 2 * kKeys * kQueries)) {}

  Panel by_token(Index tokens) { return take(tokens, padded_size); }
  Panel by_query(Index rows) { return take(rows, kQueries); }

  /// Fills `rows` rows of `to`, with zeros past the tokens and past the head's size.
  void read(TensorView from, Part part, Range tokens, Panel to, Index rows) const {
    for (Index row = 0; row < rows; ++row) {
      const Index count = row < tokens.size() ? size : 0;
      if (count > 0) widen(from, position(from, part, tokens.begin + row), count, to.row(row));
      std::fill(to.row(row) + count, to.row(row + 1), 0.0F);
    }
  }

  void write(Panel from, TensorView to, Part part, Range tokens) const {
    for (Index token = tokens.begin; token < tokens.end; ++token) {
      narrow(from.row(token - tokens.begin), to, position(to, part, token), size);
    }
  }

  const Index length;
  const Index size;
  const Index padded_size;
  const float scale;
  float* const log_sum_exp;

 private:
  Panel take(Index rows, Index cols) {
    return {std::exchange(free_space_, free_space_ + rows * cols), cols};
  }

  Index position(TensorView tensor, Part part, Index token) const {
    return (first_row_ + token) * tensor.cols + first_cols_[part];
  }

  Index first_row_;
  std::array<Index, 3> first_cols_;
  float* free_space_;
};

void scale_all(float* values, Index count, float factor) {
  for (Index i = 0; i < count; i += kLanes) store(load(values + i) * splat(factor), values + i);
}

/// The scaled queries of one tile, by token and by query.
void read_queries(const Head& head, TensorView qkv, Range queries, Panel q, Panel q_columns) {
  head.read(qkv, Head::query, queries, q, kQueries);
  scale_all(q.data, kQueries * head.padded_size, head.scale);
  transpose(q, kQueries, head.size, q_columns);
}

/// tile = the rows `keys` of `by_key`, times `columns`.
void key_products(const Head& head, Panel by_key, Range keys, Panel columns, Panel tile) {
  multiply({.a = {by_key.row(keys.begin), by_key.stride},
            .b = columns,
            .c = tile,
            .rows = keys.size(),
            .cols = kQueries,
            .depth = head.size});
}

/// columns (+)= the rows `keys` of `by_key`, weighted by the tile. The first tile starts the sum.
void weighted_keys(const Head& head, Panel by_key, Range keys, Panel tile, Panel columns) {
  multiply({.a = {by_key.row(keys.begin), by_key.stride},
            .transpose_a = true,
            .b = tile,
            .c = columns,
            .accumulate = keys.begin > 0,
            .rows = head.size,
            .cols = kQueries,
            .depth = keys.size()});
}

/// The rows `keys` of `by_key` += the queries' rows, weighted by the tile.
void weighted_queries(const Head& head, Panel tile, Panel by_token, Range keys, Panel by_key) {
  multiply({.a = tile,
            .b = by_token,
            .c = {by_key.row(keys.begin), by_key.stride},
            .accumulate = true,
            .rows = keys.size(),
            .cols = head.padded_size,
            .depth = kQueries});
}

void mask_future(Panel scores, Range keys, Range queries) {
  for (Index key = std::max(keys.begin, queries.begin + 1); key < keys.end; ++key) {
    std::fill_n(scores.row(key - keys.begin), key - queries.begin, kMasked);
  }
}

/// The softmax so far: each query's highest score, and its sum of exp(score - peak).
struct RunningSoftmax {
  PerQuery peak{};
  PerQuery total{};

  /// Turns the scores into exp(score - peak), and brings the earlier sums to the new peak.
  void absorb(Panel scores, Range keys, Panel sums, Index sum_rows) {
    const bool first = keys.begin == 0;
    for (Index q = 0; q < kQueries; q += kLanes) {
      const Vec old_peak = first ? splat(kMasked) : load(&peak[q]);
      Vec new_peak = old_peak;
      for (Index k = 0; k < keys.size(); ++k) new_peak = hn::Max(new_peak, load(scores.row(k) + q));

      const Vec fade = exponential(old_peak - new_peak);
      Vec sum = load(&total[q]) * fade;
      for (Index k = 0; k < keys.size(); ++k) {
        const Vec odds = exponential(load(scores.row(k) + q) - new_peak);
        store(odds, scores.row(k) + q);
        sum += odds;
      }
      store(new_peak, &peak[q]);
      store(sum, &total[q]);
      if (first) continue;
      for (Index r = 0; r < sum_rows; ++r) store(load(sums.row(r) + q) * fade, sums.row(r) + q);
    }
  }

  void normalize(Panel sums, Index sum_rows) const {
    for (Index q = 0; q < kQueries; q += kLanes) {
      const Vec share = splat(1) / load(&total[q]);
      for (Index r = 0; r < sum_rows; ++r) store(load(sums.row(r) + q) * share, sums.row(r) + q);
    }
  }
};

void attend(const AttentionArgs& args, Index task) {
  Head head(args, task);
  const Range all{0, head.length};
  const Panel k = head.by_token(head.length);
  const Panel v = head.by_token(head.length);
  const Panel q = head.by_token(kQueries);
  const Panel out = head.by_token(kQueries);
  const Panel q_columns = head.by_query(head.size);
  const Panel out_columns = head.by_query(head.size);
  const Panel scores = head.by_query(kKeys);
  head.read(args.qkv, Head::key, all, k, head.length);
  head.read(args.qkv, Head::value, all, v, head.length);

  for (Index i = 0; i < ceil_div(head.length, kQueries); ++i) {
    const Range queries = piece_of(all, kQueries, i);
    read_queries(head, args.qkv, queries, q, q_columns);
    RunningSoftmax softmax;
    for (Index j = 0; j < ceil_div(queries.end, kKeys); ++j) {
      const Range keys = piece_of({0, queries.end}, kKeys, j);
      key_products(head, k, keys, q_columns, scores);
      mask_future(scores, keys, queries);
      softmax.absorb(scores, keys, out_columns, head.size);
      weighted_keys(head, v, keys, scores, out_columns);
    }
    softmax.normalize(out_columns, head.size);
    transpose(out_columns, head.size, kQueries, out);
    head.write(out, args.output, Head::query, queries);
    for (Index r = 0; r < queries.size(); ++r) {
      head.log_sum_exp[queries.begin + r] = softmax.peak[r] + std::log(softmax.total[r]);
    }
  }
}

PerQuery row_dots(Panel a, Panel b) {
  PerQuery dots{};
  for (Index row = 0; row < kQueries; ++row) {
    Vec sum = zeros();
    for (Index i = 0; i < a.stride; i += kLanes) {
      sum = hn::MulAdd(load(a.row(row) + i), load(b.row(row) + i), sum);
    }
    dots[row] = sum_of(sum);
  }
  return dots;
}

/// Turns scores into probabilities, and the probabilities' gradients into the scores'.
/// `mean_grad` is each query's mean of the former, which equals its output dotted with its
/// gradient.
void softmax_backward(Panel scores, Panel grads, Index keys, const PerQuery& log_sum_exp,
                      const PerQuery& mean_grad) {
  for (Index k = 0; k < keys; ++k) {
    for (Index q = 0; q < kQueries; q += kLanes) {
      const Vec p = exponential(load(scores.row(k) + q) - load(&log_sum_exp[q]));
      store(p, scores.row(k) + q);
      store(p * (load(grads.row(k) + q) - load(&mean_grad[q])), grads.row(k) + q);
    }
  }
}

/// The heads of a group must come in turn on one thread, in whose work space the first leaves the
/// keys and values, and all add to their gradients.
void attend_backward(const AttentionBackwardArgs& args, Index number) {
  const TensorView qkv = args.forward.qkv;
  const Index group = args.forward.group_size();
  Head head(args.forward, number);
  const Range all{0, head.length};
  const Panel k = head.by_token(head.length);
  const Panel v = head.by_token(head.length);
  const Panel dk = head.by_token(head.length);
  const Panel dv = head.by_token(head.length);
  const Panel q = head.by_token(kQueries);
  const Panel out = head.by_token(kQueries);
  const Panel dout = head.by_token(kQueries);
  const Panel q_columns = head.by_query(head.size);
  const Panel dq_columns = head.by_query(head.size);
  const Panel dout_columns = head.by_query(head.size);
  const Panel scores = head.by_query(kKeys);
  const Panel score_grads = head.by_query(kKeys);
  if (number % group == 0) {
    head.read(qkv, Head::key, all, k, head.length);
    head.read(qkv, Head::value, all, v, head.length);
    std::fill(dk.data, dk.row(head.length), 0.0F);
    std::fill(dv.data, dv.row(head.length), 0.0F);
  }

  for (Index i = 0; i < ceil_div(head.length, kQueries); ++i) {
    const Range queries = piece_of(all, kQueries, i);
    read_queries(head, qkv, queries, q, q_columns);
    head.read(args.forward.output, Head::query, queries, out, kQueries);
    head.read(args.output_grad, Head::query, queries, dout, kQueries);
    transpose(dout, kQueries, head.size, dout_columns);
    const PerQuery mean_grad = row_dots(out, dout);
    PerQuery log_sum_exp{};
    std::copy_n(head.log_sum_exp + queries.begin, queries.size(), log_sum_exp.begin());

    for (Index j = 0; j < ceil_div(queries.end, kKeys); ++j) {
      const Range keys = piece_of({0, queries.end}, kKeys, j);
      key_products(head, k, keys, q_columns, scores);
      key_products(head, v, keys, dout_columns, score_grads);
      mask_future(scores, keys, queries);
      softmax_backward(scores, score_grads, keys.size(), log_sum_exp, mean_grad);
      weighted_queries(head, scores, dout, keys, dv);
      weighted_queries(head, score_grads, q, keys, dk);
      weighted_keys(head, k, keys, score_grads, dq_columns);
    }
    scale_all(dq_columns.data, head.size * kQueries, head.scale);
    transpose(dq_columns, head.size, kQueries, q);
    head.write(q, args.qkv_grad, Head::query, queries);
  }
  if (number % group != group - 1) return;
  head.write(dk, args.qkv_grad, Head::key, all);
  head.write(dv, args.qkv_grad, Head::value, all);
}

Index head_count(const AttentionArgs& args) { return args.qkv.rows / args.seq_len * args.heads; }

void attention_simd(const AttentionArgs& args, int threads) {
  parallel_for(threads, head_count(args), [&](Index task) { attend(args, task); });
}

void attention_backward_simd(const AttentionBackwardArgs& args, int threads) {
  parallel_ranges(threads, head_count(args.forward), args.forward.group_size(), [&](Range group) {
    for (Index number = group.begin; number < group.end; ++number) attend_backward(args, number);
  });
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(attention_simd);
HWY_EXPORT(attention_backward_simd);

void attention(const AttentionArgs& args, int threads) {
  HWY_DYNAMIC_DISPATCH(attention_simd)(args, threads);
}

void attention_backward(const AttentionBackwardArgs& args, int threads) {
  HWY_DYNAMIC_DISPATCH(attention_backward_simd)(args, threads);
}

}  // namespace lockstep::cpu
#endif
