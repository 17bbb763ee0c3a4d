// Stands in for cuDNN, which is not emulated, so that the choice between the two paths is tested.

#include "cuda/fused_attention.hpp"

#include "cuda/plain_attention.hpp"
#include "cuda_on_host/emulation.hpp"

namespace lockstep::cuda {
namespace {

class StandIn final : public FusedAttention {
 public:
  bool supports(const AttentionArgs& args) override {
    return args.qkv.dtype != DType::fp32 && args.head_size() % 8 == 0;
  }

  void forward(const AttentionArgs& args, CudaStream& stream) override {
    if (!supports(args)) emulation::die("fused attention at a shape that it has turned down");
    ++emulation::counts().fused_attentions;
    attention_.forward(args, stream);
  }

  void backward(const AttentionBackwardArgs& args, CudaStream& stream) override {
    attention_.backward(args, stream);
    if (emulation::faults().wrong_fused_attention)
      stream.zero(args.qkv_grad.data, args.qkv_grad.row_range({0, 1}).bytes());
  }

 private:
  CublasLt cublas_{false};
  /// A key's heads at a time, which the product's own does only for long sequences.
  PlainAttention attention_{cublas_, 1};
};

}  // namespace

std::unique_ptr<FusedAttention> make_fused_attention(const Notify& /*notify*/) {
  return std::make_unique<StandIn>();
}

}  // namespace lockstep::cuda
