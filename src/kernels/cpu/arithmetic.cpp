#include "kernels/cpu/arithmetic.hpp"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace lockstep::cpu {
namespace {

bool has_amx() {
#ifdef __x86_64__
  constexpr unsigned kAmxBf16 = 1U << 22;
  unsigned unused = 0;
  unsigned edx = 0;
  return __get_cpuid_count(7, 0, &unused, &unused, &unused, &edx) != 0 && (edx & kAmxBf16) != 0;
#else
  return false;
#endif
}

}  // namespace

bool has_bf16_instructions() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

std::string objection_to_bf16_pairs() {
  if (!has_bf16_instructions()) return "this processor lacks avx512_bf16";
  // They leave bf16 to AMX, and libxsmm/tpp-mlir#1025 found the instruction at half of fp32's
  // speed.
  return has_amx() ? "vdpbf16ps is slower than fp32 on Xeons that have AMX" : "";
}

}  // namespace lockstep::cpu
