// Matmuls of tiles that fit the first-level cache, where a library call would cost more than it
// gains. Highway compiles this header once per instruction set, hence the toggling guard.
#if defined(LOCKSTEP_TILE_PRODUCT_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_TILE_PRODUCT_INL
#undef LOCKSTEP_TILE_PRODUCT_INL
#else
#define LOCKSTEP_TILE_PRODUCT_INL
#endif

#include "kernels/cpu/operands-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

/// The columns of a matmul must be a multiple of this: two of the widest vectors.
inline constexpr Index kProductCols = 32;

/// c[rows, cols] (+)= a[rows, depth] b[depth, cols]. With `transpose_a`, a is [depth, rows].
/// The operands are words, and so is the depth.
struct TileMatmul {
  Panel a;
  bool transpose_a = false;
  Panel b;
  Panel c;
  bool accumulate = false;
  Index rows;
  Index cols;
  Index depth;
};

/// Asks for rows that will be needed soon, a few at a time. A burst would wait for the memory,
/// while these few arrive behind a tile's arithmetic.
class RowPrefetcher {
 public:
  void clear() { count_ = next_ = row_ = 0; }
  void add(TensorView rows) {
    if (rows.rows > 0) matrices_.at(count_++) = rows;
  }

  HWY_INLINE void advance() {
    constexpr Index kLine = 64;
    constexpr Index kLinesAtOnce = 8;
    for (Index lines = 0; lines < kLinesAtOnce && next_ < count_;) {
      const TensorView& matrix = matrices_[next_];
      const auto* first = static_cast<const char*>(matrix.address_of(row_ * matrix.stride()));
      for (Index at = 0; at < matrix.cols * size_of(matrix.dtype); at += kLine, ++lines)
        __builtin_prefetch(first + at, 0, 2);
      if (++row_ < matrix.rows) continue;
      row_ = 0;
      ++next_;
    }
  }

 private:
  std::array<TensorView, 8> matrices_{};
  Index count_ = 0;
  Index next_ = 0;
  Index row_ = 0;
};

/// Keeps kRows by two vectors of c in registers, and broadcasts a, which may thus have any strides.
template <class Multiplier, bool kTransposeA, Index kRows>
HWY_INLINE void multiply_registers(const TileMatmul& p, Index row, Index col) {
  const Index row_step = kTransposeA ? 1 : p.a.stride;
  const Index depth_step = kTransposeA ? p.a.stride : 1;
  const float* a = p.a.data + row * row_step;
  const float* b = p.b.data + col;
  const Panel c{p.c.row(row) + col, p.c.stride};

  Registers<Vec, kRows> left;
  Registers<Vec, kRows> right;
#pragma GCC unroll 8
  for (Index r = 0; r < kRows; ++r) {
    left[r] = p.accumulate ? load(c.row(r)) : zeros();
    right[r] = p.accumulate ? load(c.row(r) + kLanes) : zeros();
  }
#pragma GCC unroll 2
  for (Index k = 0; k < p.depth; ++k) {
    const Vec b_left = load(b + k * p.b.stride);
    const Vec b_right = load(b + k * p.b.stride + kLanes);
#pragma GCC unroll 8
    for (Index r = 0; r < kRows; ++r) {
      const Vec factor = splat(a[r * row_step + k * depth_step]);
      left[r] = Multiplier::step(factor, b_left, left[r]);
      right[r] = Multiplier::step(factor, b_right, right[r]);
    }
  }
#pragma GCC unroll 8
  for (Index r = 0; r < kRows; ++r) {
    store(left[r], c.row(r));
    store(right[r], c.row(r) + kLanes);
  }
}

template <class Multiplier, bool kTransposeA>
HWY_NOINLINE void multiply_with(const TileMatmul& matmul, RowPrefetcher& ahead) {
  constexpr Index kRows =
      HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_NEON ? 8 : 6;  // 32 registers, or 16.
  const TileMatmul p = matmul;  // A copy, which the stores to c cannot alias.
  for (Index col = 0; col < p.cols; col += 2 * kLanes) {
    Index row = 0;
    for (; row + kRows <= p.rows && p.rows - row != kRows + 2; row += kRows) {
      ahead.advance();
      multiply_registers<Multiplier, kTransposeA, kRows>(p, row, col);
    }
    for (; row + 4 <= p.rows; row += 4) multiply_registers<Multiplier, kTransposeA, 4>(p, row, col);
    for (; row < p.rows; ++row) multiply_registers<Multiplier, kTransposeA, 1>(p, row, col);
  }
}

inline void multiply(const TileMatmul& matmul, Arithmetic arithmetic, RowPrefetcher& ahead) {
  const auto with = [&]<class Multiplier>(Multiplier) {
    matmul.transpose_a ? multiply_with<Multiplier, true>(matmul, ahead)
                       : multiply_with<Multiplier, false>(matmul, ahead);
  };
  if (arithmetic == Arithmetic::fp32) return with(MultiplyAdd());
  if (arithmetic == Arithmetic::bf16_pairs) return with(DotOfPairs());
  [[maybe_unused]] const FlushSubnormals flushing;
  with(EmulatedDotOfPairs());
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
