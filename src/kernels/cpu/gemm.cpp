#include "kernels/cpu/gemm.hpp"

#include <dnnl.h>

#include "core/error.hpp"
#include "kernels/cpu/kernels.hpp"

#if DNNL_CPU_THREADING_RUNTIME != DNNL_RUNTIME_OMP && DNNL_CPU_THREADING_RUNTIME != DNNL_RUNTIME_SEQ
#error "oneDNN must use OpenMP or no threads: no other runtime can be kept to the calling thread"
#endif

namespace lockstep::cpu {

void gemm(const GemmArgs& args) {
  const dnnl_status_t status = dnnl_sgemm('N', args.transpose_b ? 'T' : 'N', args.m, args.n, args.k,
                                          1, args.a, args.a_stride, args.b, args.b_stride,
                                          args.accumulate ? 1 : 0, args.c, args.c_stride);
  if (status != dnnl_success) {
    throw Error(fmt::format("oneDNN failed with status {} on a {} x {} x {} product",
                            static_cast<int>(status), args.m, args.n, args.k));
  }
}

std::string gemm_library() {
  const dnnl_version_t& version = *dnnl_version();
  return fmt::format("oneDNN {}.{}.{}", version.major, version.minor, version.patch);
}

}  // namespace lockstep::cpu
