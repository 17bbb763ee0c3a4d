#pragma once

// Comes before any Highway header. The kernels keep vectors in arrays, which rules out the targets
// whose vector size is unknown at compile time; and each further target costs a compilation.
#ifdef LOCKSTEP_FEW_TARGETS
#define HWY_DISABLED_TARGETS (~(HWY_AVX2 | HWY_NEON | HWY_EMU128 | HWY_SCALAR))
#else
#define HWY_DISABLED_TARGETS \
  (~(HWY_AVX3 | HWY_AVX2 | HWY_SSE4 | HWY_NEON | HWY_EMU128 | HWY_SCALAR))
#endif
