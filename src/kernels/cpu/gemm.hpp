#pragma once

#include "core/index.hpp"

namespace lockstep::cpu {

/// Row-major fp32 c[m, n] (+)= a[m, k] b, where b is [k, n], or [n, k] if it is transposed.
struct GemmArgs {
  Index m, n, k;
  const float* a;
  Index a_stride;
  const float* b;
  Index b_stride;
  bool transpose_b;
  float* c;
  Index c_stride;
  bool accumulate;
};

/// The one call into oneDNN. Made from a task of parallel_for(), it runs on that thread alone.
void gemm(const GemmArgs& args);

}  // namespace lockstep::cpu
