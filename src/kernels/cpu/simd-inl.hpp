// What every kernel builds on: fp32 vectors, loaded from and stored to any dtype. Highway compiles
// this header once per instruction set, hence the toggling guard.
#if defined(LOCKSTEP_SIMD_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_SIMD_INL
#undef LOCKSTEP_SIMD_INL
#else
#define LOCKSTEP_SIMD_INL
#endif

#include "kernels/cpu/targets.hpp"

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <numbers>

#include "core/param_access.hpp"
#include "core/tensor_view.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Vec = hn::Vec<Floats>;
using Ints = hn::Rebind<std::int32_t, Floats>;
using IntVec = hn::Vec<Ints>;
using Halves = hn::Rebind<std::uint16_t, Floats>;

inline constexpr Index kLanes = hn::MaxLanes(Floats());

/// An array of vectors. std::array will not do: its members are compiled for no particular target.
template <class T, Index kCount>
using Registers = T[kCount];  // NOLINT(*-avoid-c-arrays)

HWY_INLINE Vec splat(float value) { return hn::Set(Floats(), value); }
HWY_INLINE Vec zeros() { return hn::Zero(Floats()); }
HWY_INLINE IntVec splat_int(std::int32_t value) { return hn::Set(Ints(), value); }
HWY_INLINE IntVec bits_of(Vec v) { return hn::BitCast(Ints(), v); }
HWY_INLINE Vec from_bits(IntVec bits) { return hn::BitCast(Floats(), bits); }
HWY_INLINE float sum_of(Vec v) { return hn::GetLane(hn::SumOfLanes(Floats(), v)); }
HWY_INLINE float max_of(Vec v) { return hn::GetLane(hn::MaxOfLanes(Floats(), v)); }

HWY_INLINE IntVec load_halves(const void* from) {
  return hn::PromoteTo(Ints(), hn::LoadU(Halves(), static_cast<const std::uint16_t*>(from)));
}

HWY_INLINE void store_halves(IntVec bits, void* to) {
  hn::StoreU(hn::DemoteTo(Halves(), bits), Halves(), static_cast<std::uint16_t*>(to));
}

HWY_INLINE Vec load(const float* from) { return hn::LoadU(Floats(), from); }
HWY_INLINE void store(Vec v, float* to) { hn::StoreU(v, Floats(), to); }

HWY_INLINE Vec load(const BFloat16* from) {
  return from_bits(hn::ShiftLeft<16>(load_halves(from)));
}

/// The upper half of each lane is v as bf16: to nearest even, where Highway 1.0 would truncate.
HWY_INLINE IntVec rounded_to_upper_half(Vec v) {
  const IntVec bits = bits_of(hn::IfThenElse(v == v, v, from_bits(splat_int(0x7fc00000))));
  const IntVec odd = hn::ShiftRight<16>(bits) & splat_int(1);
  return bits + splat_int(0x7fff) + odd;
}

HWY_INLINE IntVec upper_halves(IntVec bits) { return hn::ShiftRight<16>(bits) & splat_int(0xffff); }

HWY_INLINE void store(Vec v, BFloat16* to) {
  store_halves(upper_halves(rounded_to_upper_half(v)), to);
}

#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_NEON

using NativeHalves = hn::Rebind<hwy::float16_t, Floats>;

HWY_INLINE Vec load(const Float16* from) {
  const auto bits = hn::LoadU(Halves(), reinterpret_cast<const std::uint16_t*>(from));
  return hn::PromoteTo(Floats(), hn::BitCast(NativeHalves(), bits));
}

HWY_INLINE void store(Vec v, Float16* to) {
  const auto bits = hn::BitCast(Halves(), hn::DemoteTo(NativeHalves(), v));
  hn::StoreU(bits, Halves(), reinterpret_cast<std::uint16_t*>(to));
}

#else  // Highway's emulation of fp16 loses infinities and NaNs, on which loss scaling depends.

HWY_INLINE Vec load(const Float16* from) {
  const IntVec bits = load_halves(from);
  const IntVec shifted = hn::ShiftLeft<13>(bits & splat_int(0x7fff));
  const Vec finite = from_bits(shifted) * splat(0x1p112F);  // Moves the exponent's bias.
  const Vec special = from_bits(shifted | splat_int(0x7f800000));
  const Vec sign = from_bits(hn::ShiftLeft<16>(bits & splat_int(0x8000)));
  return hn::IfThenElse(finite < splat(0x1p16F), finite, special) | sign;
}

HWY_INLINE void store(Vec v, Float16* to) {
  // Adding a power of two whose last place is fp16's makes the processor do the rounding.
  const Vec magnitude = hn::Min(hn::Abs(v), splat(0x1p16F));
  const Vec power = hn::Max(magnitude, splat(0x1p-14F)) & from_bits(splat_int(0x7f800000));
  const Vec rounder = power * splat(0x1p13F);
  const Vec rounded = ((magnitude + rounder) - rounder) * splat(0x1p-112F);
  const Vec or_nan = hn::IfThenElse(v == v, rounded, from_bits(splat_int(0x7e00 << 13)));
  const IntVec sign = hn::ShiftRight<16>(bits_of(v)) & splat_int(0x8000);
  store_halves(hn::ShiftRight<13>(bits_of(or_nan)) | sign, to);
}

#endif

/// What a store and a load would make of v.
template <class T>
HWY_INLINE Vec rounded_to(Vec v) {
  std::array<T, kLanes> stored;
  store(v, stored.data());
  return load(stored.data());
}

/// The processor's own prefetcher starts anew on each page; this one does not.
template <class T>
HWY_INLINE void prefetch_ahead(const T* position) {
  constexpr std::uintptr_t kDistance = 1024;
  // Through an integer, since the address may lie past the array.
  const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(position) + kDistance;
  hwy::Prefetch(reinterpret_cast<const T*>(address));  // NOLINT(performance-no-int-to-ptr)
}

/// Access to a full vector's worth of elements.
struct WholeVector {
  template <class T>
  HWY_INLINE Vec get(const T* from) const {
    return load(from);
  }

  template <class T>
  HWY_INLINE void put(Vec v, T* to) const {
    store(v, to);
  }

  static constexpr Index size() { return kLanes; }
  static HWY_INLINE Vec padded(Vec v, float /*filler*/) { return v; }
};

/// Access to the end of an array, through a copy: the last elements meet the very instructions,
/// and so the very rounding, that the others do.
struct PartialVector {
  Index count;

  template <class T>
  HWY_INLINE Vec get(const T* from) const {
    std::array<T, kLanes> lanes{};
    std::copy_n(from, count, lanes.data());
    return load(lanes.data());
  }

  template <class T>
  HWY_INLINE void put(Vec v, T* to) const {
    std::array<T, kLanes> lanes{};
    store(v, lanes.data());
    std::copy_n(lanes.data(), count, to);
  }

  Index size() const { return count; }

  /// `v` with `filler` in the lanes past the end.
  HWY_INLINE Vec padded(Vec v, float filler) const {
    return hn::IfThenElse(hn::FirstN(Floats(), count), v, splat(filler));
  }
};

/// Calls body(index, lanes) for each vector of `range`. `lanes` is one of the two types above.
template <class Body>
HWY_INLINE void for_each_vector(Range range, const Body& body) {
  Index i = range.begin;
  for (; i + kLanes <= range.end; i += kLanes) body(i, WholeVector{});
  if (i < range.end) body(i, PartialVector{range.end - i});
}

/// Within 2 ulp. A NaN stays one, which Highway's Exp does not promise; below -87 the result is 0,
/// and above 88 it stays near the largest float.
HWY_INLINE Vec exponential(Vec x) {
  const Vec lowest = splat(-87);
  const Vec highest = splat(88);
  const Vec clamped = hn::IfThenElse(x > highest, highest, x);
  // x = n ln 2 + r. Adding the rounder leaves n, with the exponent's bias, in the low bits.
  const Vec rounder = splat(0x1.8p23F + 127);
  const Vec biased = hn::MulAdd(clamped, splat(std::numbers::log2e_v<float>), rounder);
  const Vec n = biased - rounder;
  // ln 2 in two parts, the first so short that its product with n is exact.
  constexpr double kLn2High = 45426 * 0x1p-16;
  const Vec rough = hn::NegMulAdd(n, splat(static_cast<float>(kLn2High)), clamped);
  const Vec r = hn::NegMulAdd(n, splat(static_cast<float>(std::numbers::ln2 - kLn2High)), rough);
  Vec series = splat(1.0F / 5040);
  for (const float term : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = hn::MulAdd(series, r, splat(term));
  }
  return hn::IfThenZeroElse(x < lowest, series * from_bits(hn::ShiftLeft<23>(bits_of(biased))));
}

template <class From, class To>
HWY_INLINE void copy_converting(const From* from, To* to, Index count) {
  for_each_vector({0, count},
                  [=](Index i, auto lanes) HWY_ATTR { lanes.put(lanes.get(from + i), to + i); });
}

/// Reads `count` elements of `from`, starting at `first`, as fp32.
inline void widen(TensorView from, Index first, Index count, float* to) {
  with_type(from.dtype, [&]<class T>(T) HWY_ATTR {  //
    copy_converting(from.as<T>() + first, to, count);
  });
}

/// The reverse of widen().
inline void narrow(const float* from, TensorView to, Index first, Index count) {
  with_type(to.dtype, [&]<class T>(T) HWY_ATTR {  //
    copy_converting(from, to.as<T>() + first, count);
  });
}

/// As narrow(), but adds to what the slot holds if it accumulates.
inline void deposit(const float* from, GradientSlot slot, Index first, Index count) {
  if (!slot.accumulate) return narrow(from, slot.view, first, count);
  with_type(slot.view.dtype, [&]<class T>(T) HWY_ATTR {
    T* to = slot.view.as<T>() + first;
    for_each_vector({0, count}, [=](Index i, auto lanes) HWY_ATTR {
      lanes.put(lanes.get(to + i) + lanes.get(from + i), to + i);
    });
  });
}

/// Adds the rows of `matrix`, from first to last, to `totals`, which has room for whole vectors.
inline void add_rows(TensorView matrix, float* totals) {
  with_type(matrix.dtype, [&]<class T>(T) HWY_ATTR {
    for (Index row = 0; row < matrix.rows; ++row) {
      const T* values = matrix.as<T>() + row * matrix.stride();
      for_each_vector({0, matrix.cols}, [=](Index i, auto lanes) HWY_ATTR {
        store(load(totals + i) + lanes.get(values + i), totals + i);
      });
    }
  });
}

/// An fp32 matrix whose rows are `stride` apart.
struct Panel {
  float* data;
  Index stride;

  float* row(Index index) const { return data + index * stride; }
  Panel from_row(Index index) const { return {row(index), stride}; }
  TensorView view(Index rows, Index cols) const {
    return {data, DType::fp32, rows, cols, stride - cols};
  }
};

#if HWY_TARGET != HWY_SCALAR

/// Four elements from each of some rows that are `step` apart.
template <class Tag>
HWY_INLINE hn::Vec<Tag> load_quads(Tag tag, const float* first, Index step) {
  constexpr Index kQuads = hn::MaxLanes(Tag()) / 4;
  if constexpr (kQuads == 1) {
    return hn::LoadU(tag, first);
  } else {
    const hn::Half<Tag> half;
    return hn::Combine(tag, load_quads(half, first + kQuads / 2 * step, step),
                       load_quads(half, first, step));
  }
}

/// Transposes as many rows as the tag has lanes. Each quad of a vector does four of them.
template <class Tag>
HWY_INLINE void transpose_rows(Tag tag, Panel from, Index cols, Panel to) {
  for (Index col = 0; col < cols; col += 4) {
    const auto a = load_quads(tag, from.row(0) + col, 4 * from.stride);
    const auto b = load_quads(tag, from.row(1) + col, 4 * from.stride);
    const auto c = load_quads(tag, from.row(2) + col, 4 * from.stride);
    const auto d = load_quads(tag, from.row(3) + col, 4 * from.stride);
    const auto ac_low = hn::InterleaveLower(tag, a, c);
    const auto bd_low = hn::InterleaveLower(tag, b, d);
    const auto ac_high = hn::InterleaveUpper(tag, a, c);
    const auto bd_high = hn::InterleaveUpper(tag, b, d);
    hn::StoreU(hn::InterleaveLower(tag, ac_low, bd_low), tag, to.row(col));
    hn::StoreU(hn::InterleaveUpper(tag, ac_low, bd_low), tag, to.row(col + 1));
    hn::StoreU(hn::InterleaveLower(tag, ac_high, bd_high), tag, to.row(col + 2));
    hn::StoreU(hn::InterleaveUpper(tag, ac_high, bd_high), tag, to.row(col + 3));
  }
}

#endif

/// to[col][row] = from[row][col]
inline void transpose(Panel from, Index rows, Index cols, Panel to) {
  constexpr bool kHasQuads = kLanes >= 4;
  const Index quad_rows = kHasQuads ? rows / 4 * 4 : 0;
  const Index quad_cols = cols / 4 * 4;
#if HWY_TARGET != HWY_SCALAR
  Index done = 0;
  for (; done + kLanes <= rows; done += kLanes)
    transpose_rows(Floats(), from.from_row(done), quad_cols, {to.data + done, to.stride});
  for (; done < quad_rows; done += 4)
    transpose_rows(hn::FixedTag<float, 4>(), from.from_row(done), quad_cols,
                   {to.data + done, to.stride});
#endif
  for (Index row = quad_cols == cols ? quad_rows : 0; row < rows; ++row) {
    for (Index col = row < quad_rows ? quad_cols : 0; col < cols; ++col) {
      to.row(col)[row] = from.row(row)[col];
    }
  }
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
