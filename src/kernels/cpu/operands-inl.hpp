// The operands of a tile, as 32-bit words: one fp32 number each, or two bf16 numbers that are
// neighbours in depth. Either kind is held, moved and transposed as floats, so all but the packing
// and the multiply-add itself is the same for both. Highway compiles this header once per
// instruction set, hence the toggling guard.
#if defined(LOCKSTEP_OPERANDS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_OPERANDS_INL
#undef LOCKSTEP_OPERANDS_INL
#else
#define LOCKSTEP_OPERANDS_INL
#endif

#include <cstring>
#include <type_traits>

#include "kernels/cpu/arithmetic.hpp"
#include "kernels/cpu/simd-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

struct MultiplyAdd {
  static HWY_INLINE Vec step(Vec a, Vec b, Vec sum) { return hn::MulAdd(a, b, sum); }
};

#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3

inline constexpr bool kHasPairs = true;

/// Intel's definition of vdpbf16ps: the later number of each pair first, with a rounding after
/// each. It must run under FlushSubnormals.
struct EmulatedDotOfPairs {
  static HWY_INLINE Vec step(Vec a, Vec b, Vec sum) {
    const Vec upper = from_bits(splat_int(~0xffff));
    return hn::MulAdd(from_bits(hn::ShiftLeft<16>(bits_of(a))),
                      from_bits(hn::ShiftLeft<16>(bits_of(b))),
                      hn::MulAdd(a & upper, b & upper, sum));
  }
};

class FlushSubnormals {
 public:
  FlushSubnormals() { _mm_setcsr(before_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  FlushSubnormals(const FlushSubnormals&) = delete;
  FlushSubnormals& operator=(const FlushSubnormals&) = delete;
  ~FlushSubnormals() { _mm_setcsr(before_); }

 private:
  unsigned before_ = _mm_getcsr();
};

#else

inline constexpr bool kHasPairs = false;
using EmulatedDotOfPairs = MultiplyAdd;
struct FlushSubnormals {};

#endif

#if HWY_TARGET == HWY_AVX3

/// As assembly, since the intrinsic would need a target of its own, with all kernels compiled
/// again.
struct DotOfPairs {
  static HWY_INLINE Vec step(Vec a, Vec b, Vec sum) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
  }
};

#else

using DotOfPairs = MultiplyAdd;

#endif

/// Packs operands for one kind of arithmetic. Depth that is odd ends with a zero.
class Packer {
 public:
  explicit Packer(Arithmetic wanted) : arithmetic_(available(wanted)) {}

  Arithmetic arithmetic() const { return arithmetic_; }
  bool makes_pairs() const { return arithmetic_ != Arithmetic::fp32; }
  Index depth_per_word() const { return makes_pairs() ? 2 : 1; }
  Index words(Index depth) const { return ceil_div(depth, depth_per_word()); }

  /// Whether `matrix` is words as it stands, whichever way its depth runs.
  bool is_packed(TensorView matrix) const { return !makes_pairs() && matrix.dtype == DType::fp32; }

  /// For a matrix whose depth runs along its rows.
  void pack_along(TensorView matrix, Panel to) const {
    with_type(matrix.dtype, [&]<class T>(T) HWY_ATTR {
      for (Index row = 0; row < matrix.rows; ++row) {
        const T* from = matrix.as<T>() + row * matrix.stride();
        const T* later =
            row + kRowsAhead < matrix.rows ? from + kRowsAhead * matrix.stride() : from;
        if (makes_pairs()) {
          pair_along(from, later, matrix.cols, to.row(row));
          continue;
        }
        float* packed = to.row(row);
        for_each_vector({0, matrix.cols}, [=](Index i, auto lanes) HWY_ATTR {
          hwy::Prefetch(later + i);
          lanes.put(lanes.get(from + i), packed + i);
        });
      }
    });
  }

  /// For a matrix whose depth runs down its columns. Calls put(words, their row, their first
  /// column), with zeros past the last column.
  template <class Put>
  void pack_down(TensorView matrix, const Put& put) const {
    with_type(matrix.dtype, [&]<class T>(T) HWY_ATTR {
      const Index stride = matrix.stride();
      for (Index word = 0, row = 0; row < matrix.rows; ++word, row += depth_per_word()) {
        const T* from = matrix.as<T>() + row * stride;
        const T* later = row + kRowsAhead + 1 < matrix.rows ? from + kRowsAhead * stride : from;
        if (!makes_pairs()) {
          for_each_vector({0, matrix.cols}, [&](Index i, auto lanes) HWY_ATTR {
            hwy::Prefetch(later + i);
            put(lanes.get(from + i), word, i);
          });
        } else if constexpr (kCanPair<T>) {
          const bool has_next = row + 1 < matrix.rows;
          for_each_vector({0, matrix.cols}, [&](Index i, auto lanes) HWY_ATTR {
            hwy::Prefetch(later + i);
            hwy::Prefetch(later + (has_next ? stride : 0) + i);
            put(pairs_of<T>(lanes.get(from + i), has_next ? lanes.get(from + stride + i) : zeros()),
                word, i);
          });
        }
      }
    });
  }

  /// `to` must have room for whole vectors.
  void pack_down(TensorView matrix, Panel to) const {
    pack_down(matrix,
              [to](Vec words, Index row, Index col) HWY_ATTR { store(words, to.row(row) + col); });
  }

  // The same, unless the matrix can be used where it is.

  Panel along(TensorView matrix, Panel space) const {
    if (is_packed(matrix)) return {matrix.as<float>(), matrix.stride()};
    pack_along(matrix, space);
    return space;
  }
  Panel down(TensorView matrix, Panel space) const {
    if (is_packed(matrix)) return {matrix.as<float>(), matrix.stride()};
    pack_down(matrix, space);
    return space;
  }

 private:
  /// The processor's own prefetcher does not follow a jump to the next row.
  static constexpr Index kRowsAhead = 4;
  template <class T>
  static constexpr bool kCanPair = kHasPairs && !std::is_same_v<T, Float16>;

  static Arithmetic available(Arithmetic wanted) {
    const bool exists = wanted == Arithmetic::bf16_pairs ? HWY_TARGET == HWY_AVX3 : kHasPairs;
    return exists ? wanted : Arithmetic::fp32;
  }

  template <class T>
  static HWY_INLINE Vec pairs_of(Vec first, Vec second) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return from_bits(upper_halves(bits_of(first))) | second;
    } else {
      return from_bits(upper_halves(rounded_to_upper_half(first)) |
                       (rounded_to_upper_half(second) & splat_int(~0xffff)));
    }
  }

  template <class T>
  static HWY_INLINE void pair_along(const T* from, const T* later, Index count, float* to) {
    if (count % 2 != 0) to[count / 2] = 0;
    if constexpr (std::is_same_v<T, BFloat16>) {
      constexpr Index kPerLine = 32;
      for (Index i = 0; i < count; i += kPerLine) hwy::Prefetch(later + i);
      std::memcpy(to, from, bytes_of<T>(count));
    } else if constexpr (kCanPair<T>) {
      for_each_vector({0, count}, [=](Index i, auto lanes) HWY_ATTR {
        std::array<BFloat16, kLanes> rounded;
        store(lanes.get(from + i), rounded.data());
        std::memcpy(to + i / 2, rounded.data(), bytes_of<BFloat16>(lanes.size()));
      });
    }
  }

  Arithmetic arithmetic_;
};

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
