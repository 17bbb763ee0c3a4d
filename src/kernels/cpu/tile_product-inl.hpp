// Products of tiles that fit the first-level cache, where a library call would cost more than it
// gains. Highway compiles this header once per instruction set, hence the toggling guard.
#if defined(LOCKSTEP_TILE_PRODUCT_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_TILE_PRODUCT_INL
#undef LOCKSTEP_TILE_PRODUCT_INL
#else
#define LOCKSTEP_TILE_PRODUCT_INL
#endif

#include "kernels/cpu/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

/// The columns of a product must be a multiple of this: two of the widest vectors.
inline constexpr Index kProductCols = 32;

/// c[rows, cols] (+)= a[rows, depth] b[depth, cols]. With `transpose_a`, a is [depth, rows].
struct TileProduct {
  Panel a;
  bool transpose_a = false;
  Panel b;
  Panel c;
  bool accumulate = false;
  Index rows;
  Index cols;
  Index depth;
};

/// Keeps kRows by two vectors of c in registers, and broadcasts a, which may thus have any strides.
template <Index kRows>
HWY_INLINE void multiply_registers(const TileProduct& p, Index row, Index col) {
  const Index row_step = p.transpose_a ? 1 : p.a.stride;
  const Index depth_step = p.transpose_a ? p.a.stride : 1;
  const float* a = p.a.data + row * row_step;
  const Panel b{p.b.data + col, p.b.stride};
  const Panel c{p.c.row(row) + col, p.c.stride};

  Registers<Vec, kRows> left;
  Registers<Vec, kRows> right;
#pragma GCC unroll 8
  for (Index r = 0; r < kRows; ++r) {
    left[r] = p.accumulate ? load(c.row(r)) : zeros();
    right[r] = p.accumulate ? load(c.row(r) + kLanes) : zeros();
  }
  for (Index k = 0; k < p.depth; ++k) {
    const Vec b_left = load(b.row(k));
    const Vec b_right = load(b.row(k) + kLanes);
#pragma GCC unroll 8
    for (Index r = 0; r < kRows; ++r) {
      const Vec factor = splat(a[r * row_step + k * depth_step]);
      left[r] = hn::MulAdd(factor, b_left, left[r]);
      right[r] = hn::MulAdd(factor, b_right, right[r]);
    }
  }
#pragma GCC unroll 8
  for (Index r = 0; r < kRows; ++r) {
    store(left[r], c.row(r));
    store(right[r], c.row(r) + kLanes);
  }
}

HWY_NOINLINE inline void multiply(const TileProduct& product) {
  const TileProduct p = product;  // A copy, which the stores to c cannot alias.
  for (Index col = 0; col < p.cols; col += 2 * kLanes) {
    Index row = 0;
    for (; row + 6 <= p.rows && p.rows - row != 8; row += 6) multiply_registers<6>(p, row, col);
    for (; row + 4 <= p.rows; row += 4) multiply_registers<4>(p, row, col);
    for (; row < p.rows; ++row) multiply_registers<1>(p, row, col);
  }
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
