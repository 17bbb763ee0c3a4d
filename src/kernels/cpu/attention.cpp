// Attention one tile of scores at a time, with a running softmax; backward recomputes the tiles.
// A tile has a row per key and a column per query. Each lane thus follows one query, and the
// softmax needs no reduction across lanes. Tiles beyond the causal edge, or before the first
// query's document or window, are never visited.
//
// Scores stay unscaled until their exponential, which is to base 2, as is `log_sum_exp`.

#include "kernels/cpu/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/attention.cpp"
#include <hwy/foreach_target.h>

#include <cmath>
#include <limits>
#include <numbers>
#include <utility>

#include "kernels/cpu/kernels.hpp"
#include "kernels/cpu/simd-inl.hpp"
#include "kernels/cpu/stochastic_rounding-inl.hpp"
#include "kernels/cpu/threads.hpp"
#include "kernels/cpu/tile_matmul-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

constexpr Index kQueries = kProductCols;
constexpr Index kKeys = 64;
constexpr float kMasked = -std::numeric_limits<float>::infinity();

using PerQuery = std::array<float, kQueries>;

/// Some tokens' rows as an operand, for matmuls over a head's elements and over the tokens. Words
/// of one number serve both.
struct Operand {
  Panel along;
  Panel down;
};

/// One head of one sequence: its slices of the tensors, its work space, and the matmuls of tiles.
class Head {
 public:
  using enum AttentionArgs::Part;
  using Part = AttentionArgs::Part;

  /// Query heads are numbered sequence by sequence.
  Head(const AttentionArgs& args, Index number, Arithmetic arithmetic)
      : length(args.seq_len),
        size(args.head_size()),
        padded_size(round_up(size, kProductCols)),
        scale(1 / std::sqrt(static_cast<float>(size))),
        log2_scale(scale * std::numbers::log2e_v<float>),
        log_sum_exp(args.log_sum_exp.as<float>() + number * length),
        packer_(arithmetic),
        args_(args),
        head_(number % args.heads),
        first_row_(number / args.heads * length),
        first_cols_{number % args.heads * size,
                    args.columns_of(key).begin + number % args.heads / args.group_size() * size,
                    args.columns_of(value).begin + number % args.heads / args.group_size() * size},
        // More than backward takes, with pairs and without.
        free_space_(
            thread_scratch((6 * (length + 1) + 8 * kQueries) * padded_size + 3 * kKeys * kQueries)),
        spare_tile_(by_query(kKeys)) {}

  Panel by_token(Index tokens) { return take(tokens, padded_size); }
  Panel by_query(Index rows) { return take(rows, kQueries); }
  Operand operand(Index tokens) {
    const Panel along = take(tokens, packer_.words(padded_size));
    return {along, packer_.makes_pairs() ? by_token(packer_.words(tokens)) : along};
  }

  TensorView slice(TensorView tensor, Part part, Range tokens) const {
    return tensor.row_range({first_row_ + tokens.begin, first_row_ + tokens.end})
        .column_range({first_cols_[part], first_cols_[part] + size});
  }

  Index first_key_of(Index token) const {
    if (!args_.documents.are_packed() && !args_.has_window()) return 0;
    return token - args_.reach_of(first_row_ + token);
  }
  /// From an even one, since operands may hold pairs of rows.
  Range keys_seen_by(Range queries) const {
    return {first_key_of(queries.begin) / 2 * 2, queries.end};
  }

  void apply_dropout(Panel tile, Range keys, Range queries) const {
    const DropoutMask& mask = args_.dropout;
    if (!mask.is_on()) return;
    std::array<std::uint32_t, kQueries> row_keys{};
    for (Index q = 0; q < kQueries; ++q)
      row_keys[q] = mask.key_of((first_row_ + queries.begin + q) * args_.heads + head_);
    for (Index k = 0; k < keys.size(); ++k) {
      const WordVec column = hn::Set(Words(), static_cast<std::uint32_t>(keys.begin + k));
      for (Index q = 0; q < kQueries; q += kLanes) {
        const WordVec noise = noises_of(hn::LoadU(Words(), &row_keys[q]) + column);
        store(load(tile.row(k) + q) * dropout_factors(mask, noise), tile.row(k) + q);
      }
    }
  }

  // Each packs rows into `to`, from its row `first` on, which is even.

  void read_along(TensorView rows, const Operand& to, Index first) const {
    packer_.pack_along(rows, to.along.from_row(first));
  }
  void read_down(TensorView rows, const Operand& to, Index first) const {
    packer_.pack_down(rows, to.down.from_row(packer_.words(first)));
  }
  void read_both(TensorView rows, const Operand& to, Index first) const {
    read_along(rows, to, first);
    if (packer_.makes_pairs()) read_down(rows, to, first);
  }

  /// One tile's queries, with zeros past the last; and the same with a column for each.
  void read_queries(TensorView rows, const Operand& to, Panel columns, bool needs_down) const {
    if (rows.rows < kQueries || size < padded_size) {
      std::fill(to.along.data, to.along.row(kQueries), 0.0F);
      std::fill(to.down.data, to.down.row(packer_.words(kQueries)), 0.0F);
    }
    needs_down ? read_both(rows, to, 0) : read_along(rows, to, 0);
    transpose(to.along, kQueries, packer_.words(size), columns);
  }

  /// tile = the rows `keys` of `by_key`, times `columns`.
  void key_matmuls(const Operand& by_key, Range keys, Panel columns, Panel tile) {
    multiply({.a = by_key.along.from_row(keys.begin),
              .b = columns,
              .c = tile,
              .rows = keys.size(),
              .cols = kQueries,
              .depth = packer_.words(size)});
  }

  /// columns (+)= the rows `keys` of `by_key`, weighted by the tile.
  void weighted_keys(const Operand& by_key, Range keys, Panel tile, Panel columns,
                     bool accumulate) {
    multiply({.a = by_key.down.from_row(packer_.words(keys.begin)),
              .transpose_a = true,
              .b = packer_.down(tile.view(keys.size(), kQueries), spare_tile_),
              .c = columns,
              .accumulate = accumulate,
              .rows = size,
              .cols = kQueries,
              .depth = packer_.words(keys.size())});
  }

  /// The rows `keys` of `by_key` += the queries' rows, weighted by the tile.
  void weighted_queries(Panel tile, const Operand& by_query, Range keys, Panel by_key) {
    multiply({.a = packer_.along(tile.view(keys.size(), kQueries), spare_tile_),
              .b = by_query.down,
              .c = by_key.from_row(keys.begin),
              .accumulate = true,
              .rows = keys.size(),
              .cols = padded_size,
              .depth = packer_.words(kQueries)});
  }

  /// Spreads the fetching of these over the matmuls that follow.
  void prefetch(std::initializer_list<TensorView> slices) {
    ahead_.clear();
    for (const TensorView& rows : slices) ahead_.add(rows);
  }

  const Index length;
  const Index size;
  const Index padded_size;
  const float scale;
  const float log2_scale;
  float* const log_sum_exp;

 private:
  Panel take(Index rows, Index cols) {
    return {std::exchange(free_space_, free_space_ + rows * cols), cols};
  }

  void multiply(const TileMatmul& matmul) {
    HWY_NAMESPACE::multiply(matmul, packer_.arithmetic(), ahead_);
  }

  Packer packer_;
  const AttentionArgs& args_;
  Index head_;
  Index first_row_;
  std::array<Index, 3> first_cols_;
  float* free_space_;
  Panel spare_tile_;
  RowPrefetcher ahead_;
};

/// Each row times factor_of(row), rounded.
template <class FactorOf>
void write_scaled(Panel from, const FactorOf& factor_of, TensorView to) {
  with_type(to.dtype, [&]<class T>(T) HWY_ATTR {
    for (Index row = 0; row < to.rows; ++row) {
      const float* source = from.row(row);
      T* target = to.as<T>() + row * to.stride();
      const float factor = factor_of(row);
      for_each_vector({0, to.cols}, [=](Index i, auto lanes) HWY_ATTR {
        lanes.put(load(source + i) * splat(factor), target + i);
      });
    }
  });
}

/// 2^x within 2 ulp, for x that is not large. A NaN stays one, and below -126 the result is 0.
HWY_INLINE Vec power_of_two(Vec x) {
  // Adding the rounder leaves the nearest integer, with the exponent's bias, in the low bits.
  const Vec rounder = splat(0x1.8p23F + 127);
  const Vec biased = x + rounder;
  const Vec rest = x - (biased - rounder);
  // The series of exp(rest ln 2).
  constexpr auto kTerms = [] {
    std::array<double, 7> terms{1};
    for (int i = 1; i < std::ssize(terms); ++i) terms[i] = terms[i - 1] * std::numbers::ln2 / i;
    return terms;
  }();
  Vec series = splat(static_cast<float>(kTerms.back()));
#pragma GCC unroll 8
  for (Index i = std::ssize(kTerms) - 2; i >= 0; --i)
    series = hn::MulAdd(series, rest, splat(static_cast<float>(kTerms[i])));
  return hn::IfThenZeroElse(x < splat(-126),
                            series * from_bits(hn::ShiftLeft<23>(bits_of(biased))));
}

void mask_future(Panel scores, Range keys, Range queries) {
  for (Index key = std::max(keys.begin, queries.begin + 1); key < keys.end; ++key) {
    float* row = scores.row(key - keys.begin);
    for (Index q = 0; q < key - queries.begin; q += kLanes) {
      const auto is_earlier = hn::FirstN(Floats(), std::min(kLanes, key - queries.begin - q));
      store(hn::IfThenElse(is_earlier, splat(kMasked), load(row + q)), row + q);
    }
  }
}

/// The keys that lie before a query's first. Those firsts never fall from one query to the next.
void mask_past(const Head& head, Panel scores, Range keys, Range queries) {
  const Index end = std::min(keys.end, head.first_key_of(queries.end - 1));
  for (Index key = keys.begin, seeing = 0; key < end; ++key) {
    while (head.first_key_of(queries.begin + seeing) <= key) ++seeing;
    float* row = scores.row(key - keys.begin);
    std::fill(row + seeing, row + queries.size(), kMasked);
  }
}

/// Of the first `rows` rows, in four chains, since each maximum waits for the one before.
HWY_INLINE Vec column_maxima(const float* first, Index rows) {
  Registers<Vec, 4> chains{load(first), load(first), load(first), load(first)};
  Index row = 0;
  for (; row + 4 <= rows; row += 4) {
#pragma GCC unroll 4
    for (Index i = 0; i < 4; ++i)
      chains[i] = hn::Max(chains[i], load(first + (row + i) * kQueries));
  }
  for (; row < rows; ++row) chains[0] = hn::Max(chains[0], load(first + row * kQueries));
  return hn::Max(hn::Max(chains[0], chains[1]), hn::Max(chains[2], chains[3]));
}

/// The softmax so far: each query's highest scaled score, and its sum of 2^(score - peak).
struct RunningSoftmax {
  float log2_scale;
  Index first_query;
  PerQuery peak{};
  PerQuery total{};

  /// Turns the scores into 2^(score - peak), and brings the earlier sums to the new peak.
  void absorb(Panel scores, Range keys, Panel sums, Index sum_rows, bool first) {
    const Vec scale = splat(log2_scale);
    for (Index q = 0; q < kQueries; q += kLanes) {
      // It starts finite, since a whole tile may be masked for some queries.
      const Vec old_peak = first ? splat(std::numeric_limits<float>::lowest()) : load(&peak[q]);
      const Vec new_peak = hn::Max(old_peak, column_maxima(scores.data + q, keys.size()) * scale);
      const Vec fade = power_of_two(old_peak - new_peak);
      Vec sum = load(&total[q]) * fade;
      // The queries of this vector see no key past their last.
      const Index seen = std::clamp<Index>(first_query + q + kLanes - keys.begin, 0, keys.size());
      for (Index k = seen; k < keys.size(); ++k) store(zeros(), scores.row(k) + q);
      for (Index k = 0; k < seen; ++k) {
        // Not fused: the peak was rounded like this, and for a huge one that matters.
        const Vec odds = power_of_two(load(scores.row(k) + q) * scale - new_peak);
        store(odds, scores.row(k) + q);
        sum += odds;
      }
      store(new_peak, &peak[q]);
      store(sum, &total[q]);
      if (first) continue;
      for (Index r = 0; r < sum_rows; ++r) store(load(sums.row(r) + q) * fade, sums.row(r) + q);
    }
  }
};

void attend(const AttentionArgs& args, Index number, Arithmetic arithmetic) {
  Head head(args, number, arithmetic);
  const Range all{0, head.length};
  const Operand k = head.operand(head.length);
  const Operand v = head.operand(head.length);
  const Operand q = head.operand(kQueries);
  const Panel out = head.by_token(kQueries);
  const Panel q_columns = head.by_query(head.size);
  const Panel out_columns = head.by_query(head.size);
  const Panel scores = head.by_query(kKeys);
  const auto of_qkv = [&](Head::Part part, Range tokens) {
    return head.slice(args.qkv, part, tokens);
  };

  for (Index i = 0; i < ceil_div(head.length, kQueries); ++i) {
    // Each tile of queries sees its own tokens' keys for the first time.
    const Range queries = piece_of(all, kQueries, i);
    const Range next = piece_of(all, kQueries, i + 1);
    const TensorView output = head.slice(args.output, Head::query, queries);
    head.read_along(of_qkv(Head::key, queries), k, queries.begin);
    head.read_down(of_qkv(Head::value, queries), v, queries.begin);
    if (queries.end <= args.first_query) continue;
    head.read_queries(of_qkv(Head::query, queries), q, q_columns, false);
    head.prefetch(
        {output, of_qkv(Head::query, next), of_qkv(Head::key, next), of_qkv(Head::value, next)});

    RunningSoftmax softmax{head.log2_scale, queries.begin};
    const Range seen = head.keys_seen_by(queries);
    for (Index j = 0; j < ceil_div(seen.size(), kKeys); ++j) {
      const Range keys = piece_of(seen, kKeys, j);
      head.key_matmuls(k, keys, q_columns, scores);
      mask_future(scores, keys, queries);
      mask_past(head, scores, keys, queries);
      softmax.absorb(scores, keys, out_columns, head.size, j == 0);
      head.apply_dropout(scores, keys, queries);
      head.weighted_keys(v, keys, scores, out_columns, j > 0);
    }
    transpose(out_columns, head.size, kQueries, out);
    write_scaled(out, [&](Index row) { return 1 / softmax.total[row]; }, output);
    for (Index r = 0; r < queries.size(); ++r) {
      head.log_sum_exp[queries.begin + r] = softmax.peak[r] + std::log2(softmax.total[r]);
    }
  }
}

PerQuery row_dots(TensorView a, TensorView b) {
  PerQuery dots{};
  with_type(a.dtype, [&]<class T>(T) HWY_ATTR {
    for (Index row = 0; row < a.rows; ++row) {
      Vec sum = zeros();
      for_each_vector({0, a.cols}, [&](Index i, auto lanes) HWY_ATTR {
        sum = hn::MulAdd(lanes.get(a.as<T>() + row * a.stride() + i),
                         lanes.get(b.as<T>() + row * b.stride() + i), sum);
      });
      dots[row] = sum_of(sum);
    }
  });
  return dots;
}

/// Turns scores into probabilities, and the probabilities' gradients into the scaled scores'.
/// `mean_grad` is each query's mean of the former, which equals its output dotted with its
/// gradient.
void softmax_backward(Panel scores, Panel grads, Index keys, float log2_scale,
                      const PerQuery& log_sum_exp, const PerQuery& mean_grad) {
  for (Index q = 0; q < kQueries; q += kLanes) {
    const Vec offset = load(&log_sum_exp[q]);
    const Vec mean = load(&mean_grad[q]);
    for (Index k = 0; k < keys; ++k) {
      const Vec p = power_of_two(load(scores.row(k) + q) * splat(log2_scale) - offset);
      store(p, scores.row(k) + q);
      store(p * (load(grads.row(k) + q) - mean), grads.row(k) + q);
    }
  }
}

/// The heads of a group must come in turn on one thread, in whose work space the first leaves the
/// keys and values, and all add to their gradients.
void attend_backward(const AttentionBackwardArgs& args, Index number, Arithmetic arithmetic) {
  const Index group = args.forward.group_size();
  Head head(args.forward, number, arithmetic);
  const Range all{0, head.length};
  const Operand k = head.operand(head.length);
  const Operand v = head.operand(head.length);
  const Panel dk = head.by_token(head.length);
  const Panel dv = head.by_token(head.length);
  const Operand q = head.operand(kQueries);
  const Operand dout = head.operand(kQueries);
  const Panel dq = head.by_token(kQueries);
  const Panel q_columns = head.by_query(head.size);
  const Panel dq_columns = head.by_query(head.size);
  const Panel dout_columns = head.by_query(head.size);
  const Panel scores = head.by_query(kKeys);
  const Panel score_grads = head.by_query(kKeys);
  const auto of_qkv = [&](Head::Part part, Range tokens) {
    return head.slice(args.forward.qkv, part, tokens);
  };
  const auto score_scale = [&](Index /*row*/) { return head.scale; };
  const auto output = [&](Range tokens) {
    return head.slice(args.forward.output, Head::query, tokens);
  };
  const auto output_grad = [&](Range tokens) {
    return head.slice(args.output_grad, Head::query, tokens);
  };
  const auto of_grad = [&](Head::Part part, Range tokens) {
    return head.slice(args.qkv_grad, part, tokens);
  };

  for (Index i = 0; i < ceil_div(head.length, kQueries); ++i) {
    const Range queries = piece_of(all, kQueries, i);
    const Range next = piece_of(all, kQueries, i + 1);
    if (number % group == 0) {
      head.read_both(of_qkv(Head::key, queries), k, queries.begin);
      head.read_along(of_qkv(Head::value, queries), v, queries.begin);
      std::fill(dk.row(queries.begin), dk.row(queries.end), 0.0F);
      std::fill(dv.row(queries.begin), dv.row(queries.end), 0.0F);
    }
    head.read_queries(of_qkv(Head::query, queries), q, q_columns, true);
    head.read_queries(output_grad(queries), dout, dout_columns, true);
    const PerQuery mean_grad = row_dots(output(queries), output_grad(queries));
    PerQuery log_sum_exp{};
    std::copy_n(head.log_sum_exp + queries.begin, queries.size(), log_sum_exp.begin());
    head.prefetch({of_grad(Head::query, queries), of_qkv(Head::query, next),
                   of_qkv(Head::key, next), of_qkv(Head::value, next), output(next),
                   output_grad(next), of_grad(Head::key, queries), of_grad(Head::value, queries)});

    const Range seen = head.keys_seen_by(queries);
    for (Index j = 0; j < ceil_div(seen.size(), kKeys); ++j) {
      const Range keys = piece_of(seen, kKeys, j);
      head.key_matmuls(k, keys, q_columns, scores);
      head.key_matmuls(v, keys, dout_columns, score_grads);
      mask_future(scores, keys, queries);
      mask_past(head, scores, keys, queries);
      head.apply_dropout(score_grads, keys, queries);
      softmax_backward(scores, score_grads, keys.size(), head.log2_scale, log_sum_exp, mean_grad);
      head.apply_dropout(scores, keys, queries);
      head.weighted_queries(scores, dout, keys, dv);
      head.weighted_queries(score_grads, q, keys, dk);
      head.weighted_keys(k, keys, score_grads, dq_columns, j > 0);
    }
    transpose(dq_columns, head.size, kQueries, dq);
    write_scaled(dq, score_scale, of_grad(Head::query, queries));
  }
  if (number % group != group - 1) return;
  write_scaled(dk, score_scale, of_grad(Head::key, all));
  write_scaled(dv, [](Index /*row*/) { return 1.0F; }, of_grad(Head::value, all));
}

Index head_count(const AttentionArgs& args) { return args.qkv.rows / args.seq_len * args.heads; }

void attention_simd(const AttentionArgs& args, Arithmetic arithmetic, int threads) {
  parallel_for(threads, head_count(args), [&](Index task) { attend(args, task, arithmetic); });
}

void attention_backward_simd(const AttentionBackwardArgs& args, Arithmetic arithmetic,
                             int threads) {
  parallel_ranges(threads, head_count(args.forward), args.forward.group_size(), [&](Range group) {
    for (Index number = group.begin; number < group.end; ++number)
      attend_backward(args, number, arithmetic);
  });
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(attention_simd);
HWY_EXPORT(attention_backward_simd);

void attention(const AttentionArgs& args, Arithmetic arithmetic, int threads) {
  HWY_DYNAMIC_DISPATCH(attention_simd)(args, arithmetic, threads);
}

void attention_backward(const AttentionBackwardArgs& args, Arithmetic arithmetic, int threads) {
  HWY_DYNAMIC_DISPATCH(attention_backward_simd)(args, arithmetic, threads);
}

}  // namespace lockstep::cpu
#endif
