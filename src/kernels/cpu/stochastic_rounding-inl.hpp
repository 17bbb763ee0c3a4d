// kernels/stochastic_rounding.hpp and dropout_mask.hpp in vectors. Highway compiles this header
// once per instruction set, hence the toggling guard.
#if defined(LOCKSTEP_STOCHASTIC_ROUNDING_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_STOCHASTIC_ROUNDING_INL
#undef LOCKSTEP_STOCHASTIC_ROUNDING_INL
#else
#define LOCKSTEP_STOCHASTIC_ROUNDING_INL
#endif

#include <type_traits>

#include "kernels/cpu/simd-inl.hpp"
#include "kernels/dropout_mask.hpp"
#include "kernels/stochastic_rounding.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

using Words = hn::Rebind<std::uint32_t, Floats>;
using WordVec = hn::Vec<Words>;

/// Of keys to which the offsets have been added.
HWY_INLINE WordVec noises_of(WordVec counters) {
  WordVec bits = hn::Mul(counters, hn::Set(Words(), kFirstNoiseFactor));
  bits = hn::Mul(bits ^ hn::ShiftRight<15>(bits), hn::Set(Words(), kSecondNoiseFactor));
  return bits ^ hn::ShiftRight<16>(bits);
}

/// For the elements from `offset` on.
HWY_INLINE WordVec rounding_noises(std::uint32_t key, Index offset) {
  return noises_of(hn::Set(Words(), key + static_cast<std::uint32_t>(offset)) +
                   hn::Iota(Words(), 0));
}

/// What dropout multiplies by: 0, or DropoutMask::kept_factor().
HWY_INLINE Vec dropout_factors(const DropoutMask& mask, WordVec noise) {
  const Vec draw = hn::ConvertTo(Floats(), hn::BitCast(Ints(), hn::ShiftRight<8>(noise)));
  return hn::IfThenZeroElse(draw < splat(static_cast<float>(mask.threshold())),
                            splat(mask.kept_factor()));
}

/// Stores a moment, and returns what was stored.
template <class Moment, class Lanes>
HWY_INLINE Vec put_moment(Lanes lanes, Vec value, WordVec noise, Moment* to) {
  if constexpr (std::is_same_v<Moment, float>) {
    lanes.put(value, to);
    return value;
  } else {
    // A NaN stays one: the processor keeps the low half of its bits zero.
    const WordVec bits = hn::BitCast(Words(), value) + (noise & hn::Set(Words(), 0xffffU));
    const Vec rounded = hn::BitCast(Floats(), bits & hn::Set(Words(), 0xffff0000U));
    if constexpr (std::is_same_v<Lanes, WholeVector>) {
      store_halves(hn::BitCast(Ints(), hn::ShiftRight<16>(bits)), to);
    } else {
      lanes.put(rounded, to);
    }
    return rounded;
  }
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
