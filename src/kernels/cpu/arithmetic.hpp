#pragma once

#include <cstdint>
#include <string>

namespace lockstep::cpu {

/// How the tiles of matmuls and attention multiply. The sums are fp32 in every case.
enum class Arithmetic : std::uint8_t {
  /// Widens its operands.
  fp32,
  /// For bf16 operands: vdpbf16ps, which takes two steps of depth at once and flushes subnormal
  /// numbers. The processor must have avx512_bf16.
  bf16_pairs,
  /// The very bits of that, from fp32 instructions, for processors that have AVX2 and lack it.
  emulated_bf16_pairs,
};

bool has_bf16_instructions();
/// Why bf16_pairs should not be used on this processor, or nothing.
std::string objection_to_bf16_pairs();

}  // namespace lockstep::cpu
