#include "kernels/cpu/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/muon.cpp"
#include <hwy/foreach_target.h>

#include "kernels/cpu/kernels.hpp"
#include "kernels/cpu/simd-inl.hpp"
#include "kernels/cpu/stochastic_rounding-inl.hpp"
#include "kernels/cpu/threads.hpp"
#include "kernels/muon_coefficients.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {
namespace {

/// The range's values: in place if they are fp32 already, or else widened into the thread's
/// scratch.
float* floats_of(TensorView values, Range range) {
  if (values.dtype == DType::fp32) return values.as<float>() + range.begin;
  float* widened = thread_scratch(kElementsPerTask);
  widen(values, range.begin, range.size(), widened);
  return widened;
}

template <class Moment, class Direction>
void advance_momentum(const MuonMomentumArgs& args, const MomentumCoefficients c, Range range) {
  const float* gradients = floats_of(args.gradient, range);
  Moment* momenta = args.momentum.as<Moment>() + range.begin;
  Direction* directions = args.direction.as<Direction>() + range.begin;
  const Index offset = args.offset + range.begin;
  for_each_vector({0, range.size()}, [=](Index i, auto lanes) HWY_ATTR {
    const Vec g = lanes.get(gradients + i) * splat(c.factors.unscale) * splat(c.factors.clip);
    Vec momentum = hn::MulAdd(splat(c.kept), lanes.get(momenta + i), splat(c.added) * g);
    momentum =
        put_moment(lanes, momentum, rounding_noises(c.rounding_key, offset + i), momenta + i);
    lanes.put(hn::MulAdd(splat(c.of_momentum), momentum, splat(c.of_gradient) * g), directions + i);
  });
}

void muon_momentum_simd(const MuonMomentumArgs& args, int threads) {
  if (args.plan.update_numbers[args.tensor] == 0) {
    std::fill_n(args.direction.as<char>(), args.direction.bytes(), 0);
    return;
  }
  const MomentumCoefficients c = momentum_coefficients(args.plan, args.tensor);
  parallel_ranges(threads, args.direction.size(), kElementsPerTask, [&](Range range) {
    with_moment_type(args.momentum.dtype, [&]<class Moment>(Moment) {
      with_moment_type(args.direction.dtype, [&]<class Direction>(Direction) {
        advance_momentum<Moment, Direction>(args, c, range);
      });
    });
  });
}

template <class Weight>
void move_weights(const MuonUpdateArgs& args, const MuonCoefficients c, Range range) {
  const float* directions = floats_of(args.direction, range);
  Weight* weights = args.weights.as<Weight>() + range.begin;
  float* masters = args.master.is_given() ? args.master.as<float>() + range.begin : nullptr;
  for_each_vector({0, range.size()}, [=](Index i, auto lanes) HWY_ATTR {
    const Vec old = masters != nullptr ? lanes.get(masters + i) : lanes.get(weights + i);
    const Vec weight =
        hn::MulSub(old, splat(c.decay), splat(c.step_size) * lanes.get(directions + i));
    if (masters != nullptr) lanes.put(weight, masters + i);
    lanes.put(weight, weights + i);
  });
}

void muon_update_simd(const MuonUpdateArgs& args, int threads) {
  if (args.plan.update_numbers[args.tensor] == 0) return;
  const MuonCoefficients c = muon_coefficients(args);
  parallel_ranges(threads, args.direction.size(), kElementsPerTask, [&](Range range) {
    with_type(args.weights.dtype,
              [&]<class Weight>(Weight) { move_weights<Weight>(args, c, range); });
  });
}

/// In an order that follows from the size alone.
double sum_of_squares(TensorView matrix, int threads) {
  constexpr Index kAtOnce = 1024;
  std::array<BlockStats, kAtOnce> stats;
  double sum = 0;
  for (Index index = 0; index < ceil_div(matrix.size(), kAtOnce * kBlockSize); ++index) {
    const TensorView part =
        matrix.elements(piece_of({0, matrix.size()}, kAtOnce * kBlockSize, index));
    const Blocks blocks = Blocks::of_array(part.size());
    cpu::analyse({blocks, {part.data, part.dtype}, stats.data()}, threads);
    for (Index block = 0; block < blocks.count; ++block) sum += stats[block].sum_squares;
  }
  return sum;
}

void normalize_simd(TensorView from, TensorView to, int threads) {
  const float factor = normalizing_factor(sum_of_squares(from, threads));
  with_moment_type(from.dtype, [&]<class T>(T) {
    parallel_ranges(threads, from.size(), kElementsPerTask, [=](Range range) HWY_ATTR {
      for_each_vector(range, [=](Index i, auto lanes) HWY_ATTR {
        lanes.put(lanes.get(from.as<T>() + i) * splat(factor), to.as<T>() + i);
      });
    });
  });
}

/// Copies the upper half of a square fp32 matrix to the lower.
void mirror_simd(TensorView matrix, int threads) {
  constexpr Index kBand = 16;
  const Panel all{matrix.as<float>(), matrix.cols};
  parallel_ranges(threads, matrix.rows, kBand, [=](Range band) HWY_ATTR {
    transpose({all.data + band.begin, all.stride}, band.begin, band.size(),
              all.from_row(band.begin));
    for (Index row = band.begin; row < band.end; ++row) {
      for (Index col = band.begin; col < row; ++col) all.row(row)[col] = all.row(col)[row];
    }
  });
}

void polynomial_simd(TensorView gram, TensorView square, TensorView polynomial, int threads) {
  const Index size = gram.cols;
  with_moment_type(gram.dtype, [&]<class T>(T) {
    parallel_ranges(threads, size, rows_per_task(size), [=](Range rows) HWY_ATTR {
      for (Index row = rows.begin; row < rows.end; ++row) {
        const T* grams = gram.as<T>() + row * size;
        float* sums = square.as<float>() + row * size;
        T* result = polynomial.as<T>() + row * size;
        for_each_vector({0, size}, [=](Index i, auto lanes) HWY_ATTR {
          const auto is_diagonal =
              hn::Iota(Ints(), 0) == splat_int(static_cast<std::int32_t>(row - i));
          const Vec linear =
              hn::IfThenElseZero(hn::RebindMask(Floats(), is_diagonal), splat(kLinear));
          const Vec cubic = hn::MulAdd(splat(kCubic), lanes.get(grams + i), linear);
          lanes.put(hn::MulAdd(splat(kQuintic), lanes.get(sums + i), cubic), result + i);
        });
      }
    });
  });
}

}  // namespace
}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(muon_momentum_simd);
HWY_EXPORT(muon_update_simd);
HWY_EXPORT(normalize_simd);
HWY_EXPORT(mirror_simd);
HWY_EXPORT(polynomial_simd);

namespace {

/// Calls body(index, threads) for each matrix. Small ones go faster a thread to each.
template <class Body>
void for_each_matrix(Index count, int threads, const Body& body) {
  const Index side_by_side = threads > 1 ? count / threads * threads : 0;
  parallel_for(threads, side_by_side, [&](Index index) { body(index, 1); });
  for (Index index = side_by_side; index < count; ++index) body(index, threads);
}

}  // namespace

void muon_momentum(const MuonMomentumArgs& args, int threads) {
  HWY_DYNAMIC_DISPATCH(muon_momentum_simd)(args, threads);
}

void muon_update(const MuonUpdateArgs& args, int threads) {
  HWY_DYNAMIC_DISPATCH(muon_update_simd)(args, threads);
}

void normalize(const NormalizeArgs& args, int threads) {
  for_each_matrix(args.from.count, threads, [&](Index index, int team) {
    HWY_DYNAMIC_DISPATCH(normalize_simd)(args.from[index], args.to[index], team);
  });
}

void newton_schulz(const NewtonSchulzArgs& args, Arithmetic arithmetic, int threads) {
  const bool is_tall = args.is_tall();
  for_each_matrix(args.x.count, threads, [&](Index index, int team) {
    const auto symmetric_matmul = [&](MatmulArgs operands) {
      operands.upper_only = true;
      matmul(operands, arithmetic, team);
      HWY_DYNAMIC_DISPATCH(mirror_simd)(operands.c, team);
    };
    const TensorView x = args.x[index];
    const TensorView gram = args.gram[index];
    const TensorView sums = args.sums[index];
    const TensorView polynomial = args.polynomial[index];
    const bool is_narrow = gram.dtype != DType::fp32;
    symmetric_matmul({.a = x,
                      .transpose_a = is_tall,
                      .b = x,
                      .transpose_b = !is_tall,
                      .c = is_narrow ? sums : gram});
    if (is_narrow) convert(sums, gram, team);
    symmetric_matmul({.a = gram, .b = gram, .c = sums});
    HWY_DYNAMIC_DISPATCH(polynomial_simd)(gram, sums, polynomial, team);
    matmul({.a = is_tall ? x : polynomial, .b = is_tall ? polynomial : x, .c = args.next[index]},
           arithmetic, team);
  });
}

}  // namespace lockstep::cpu
#endif
