#include "kernels/cuda/fused_attention.hpp"

namespace lockstep::cuda {

std::unique_ptr<FusedAttention> make_fused_attention(bool /*deterministic*/,
                                                     const Notify& /*notify*/) {
  throw Error("this build did not find cuDNN and its frontend");
}

}  // namespace lockstep::cuda
