// GELU on vectors. Highway compiles this header once per instruction set, hence the toggling guard.

#if defined(LOCKSTEP_GELU_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_GELU_INL
#undef LOCKSTEP_GELU_INL
#else
#define LOCKSTEP_GELU_INL
#endif

#include "kernels/cpu/simd-inl.hpp"
#include "kernels/gelu_constants.hpp"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

HWY_INLINE Vec gate(Vec x) {
  const Vec minus_z = x * hn::MulAdd(x * x, splat(-kGeluCubic), splat(-kGeluLinear));
  return splat(1) / (splat(1) + exponential(minus_z));
}

struct Gelu {
  static HWY_INLINE Vec forward(Vec x) { return x * gate(x); }
  static HWY_INLINE Vec backward(Vec x, Vec grad) {
    const Vec s = gate(x);
    const Vec z_slope = hn::MulAdd(x * x, splat(3 * kGeluCubic), splat(kGeluLinear));
    return grad * hn::MulAdd(s * (splat(1) - s) * x, z_slope, s);
  }
};

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
