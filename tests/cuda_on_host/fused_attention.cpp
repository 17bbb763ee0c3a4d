// Stands in for cuDNN, which is not emulated, so that the choice between the two paths is tested.

#include "kernels/cuda/fused_attention.hpp"

#include <cstring>

#include "cuda_on_host/emulation.hpp"
#include "cuda_on_host/memory.hpp"
#include "cuda_on_host/streams.hpp"
#include "kernels/cuda/plain_attention.hpp"

namespace lockstep::cuda {
namespace {

using emulation::Execution;

void write_zeros(TensorView output, CudaStream& stream) {
  if (emulation::execution == Execution::nothing) return;
  emulation::enqueue(stream.handle(), [output] {
    emulation::map(output.data);
    std::memset(output.data, 0, output.bytes());
  });
}

class StandIn final : public FusedAttention {
 public:
  bool supports(const AttentionArgs& args) override {
    return args.qkv.dtype != DType::fp32 && args.head_size() % 8 == 0;
  }

  void forward(const AttentionArgs& args, CudaStream& stream) override {
    if (!supports(args)) emulation::die("fused attention at a shape that it has turned down");
    ++emulation::counts().fused_attentions;
    if (emulation::execution != Execution::everything) return write_zeros(args.output, stream);
    attention_.forward(args, stream);
  }

  void backward(const AttentionBackwardArgs& args, CudaStream& stream) override {
    ++emulation::counts().fused_attention_backwards;
    if (emulation::execution != Execution::everything) return write_zeros(args.qkv_grad, stream);
    attention_.backward(args, stream);
    const bool is_odd = emulation::counts().fused_attention_backwards % 2 == 1;
    if (emulation::faults().wrong_fused_attention ||
        (emulation::faults().varying_fused_attention && is_odd))
      stream.zero(args.qkv_grad.data, args.qkv_grad.row_range({0, 1}).bytes());
  }

 private:
  CublasLt cublas_{false};
  /// A key's heads at a time, which the product's own does only for long sequences.
  PlainAttention attention_{cublas_, 1};
};

}  // namespace

std::unique_ptr<FusedAttention> make_fused_attention(bool /*deterministic*/,
                                                     const Notify& /*notify*/) {
  return std::make_unique<StandIn>();
}

}  // namespace lockstep::cuda
