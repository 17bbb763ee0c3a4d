#include <utility>

#include "core/cpu/cpu_device.hpp"
#include "core/cpu/cpu_stream.hpp"
#include "kernels/adamw_coefficients.hpp"
#include "kernels/backend.hpp"
#include "kernels/cpu/kernels.hpp"
#include "kernels/step_decision.hpp"

namespace lockstep {
namespace {

template <auto kKernel, class... Args>
void launch(Stream& stream, const Args&... args) {
  const int threads = CpuStream::threads_of(stream);
  CpuStream::launch(stream, [=] { kKernel(args..., threads); });
}

struct OneThread {
  static Index member() { return 0; }
  static Index size() { return 1; }
  static double sum(double value) { return value; }
  static Index least(Index value) { return value; }
};

class CpuOptimizerOps final : public OptimizerOps {
 public:
  explicit CpuOptimizerOps(cpu::Arithmetic for_bf16) : for_bf16_(for_bf16) {}

  void analyse(const AnalyseArgs& args, Stream& stream) override {
    launch<cpu::analyse>(stream, args);
  }
  void fold(const FoldArgs& args, Stream& stream) override {
    CpuStream::launch(stream, [=] {
      for (Index index = 0; index < ceil_div(args.count, kFoldWidth); ++index)
        fold_stats<OneThread>(args, index);
    });
  }
  void sum_by_tensor(const TensorSquaresArgs& args, Stream& stream) override {
    CpuStream::launch(stream, [=] {
      for (Index tensor = 0; tensor < args.tensor_count; ++tensor)
        sum_tensor_squares<OneThread>(args, tensor);
    });
  }
  void add_small_batch(const SmallBatchArgs& args, Stream& stream) override {
    CpuStream::launch(stream, [=] { lockstep::add_small_batch<OneThread>(args); });
  }
  void decide(const DecideArgs& args, Stream& stream) override {
    CpuStream::launch(stream, [=] { decide_step<OneThread>(args); });
  }
  void prepare_adamw(const UpdatePlan& plan, UpdateCoefficients* coefficients,
                     Stream& stream) override {
    CpuStream::launch(stream, [=] { lockstep::prepare_adamw<OneThread>(plan, coefficients); });
  }
  void adamw(const AdamWArgs& args, Stream& stream) override { launch<cpu::adamw>(stream, args); }
  void muon_momentum(const MuonMomentumArgs& args, Stream& stream) override {
    launch<cpu::muon_momentum>(stream, args);
  }
  void normalize(const NormalizeArgs& args, Stream& stream) override {
    launch<cpu::normalize>(stream, args);
  }
  void newton_schulz(const NewtonSchulzArgs& args, Stream& stream) override {
    launch<cpu::newton_schulz>(
        stream, args, args.x.first.dtype == DType::bf16 ? for_bf16_ : cpu::Arithmetic::fp32);
  }
  void muon_update(const MuonUpdateArgs& args, Stream& stream) override {
    launch<cpu::muon_update>(stream, args);
  }
  void convert(TensorView from, TensorView to, Stream& stream) override {
    launch<cpu::convert>(stream, from, to);
  }
  void copy_blocks(const CopyBlocksArgs& args, Stream& stream) override {
    launch<cpu::copy_blocks>(stream, args);
  }
  void accumulate(const AccumulateArgs& args, Stream& stream) override {
    launch<cpu::accumulate>(stream, args);
  }
  void divide(TensorView values, float divisor, Stream& stream) override {
    launch<cpu::divide>(stream, values, divisor);
  }
  void checksum(const ChecksumArgs& args, Stream& stream) override {
    launch<cpu::checksum>(stream, args);
  }
  void store(const StoreArgs& args, Stream& stream) override {
    CpuStream::launch(stream, [=] { std::memcpy(args.to, args.bytes.data(), args.size); });
  }

 private:
  cpu::Arithmetic for_bf16_;
};

class CpuModelOps final : public ModelOps {
 public:
  /// With an `objection`, bf16 stays on the plain path.
  CpuModelOps(cpu::Arithmetic for_bf16, std::string objection)
      : for_bf16_(for_bf16), objection_(std::move(objection)) {}

  std::vector<std::string> enable_fast_paths(DType dtype, Stream& /*stream*/) override {
    if (dtype != DType::bf16) return {};
    objection_.empty() ? paths_.turn_on(FastPath::native_bf16, dtype)
                       : paths_.turn_off(FastPath::native_bf16, dtype, objection_);
    return {};
  }
  std::vector<FastPathStatus> fast_paths(DType dtype) const override {
    return paths_.statuses(dtype);
  }

  void matmul(const MatmulArgs& args, Stream& stream) override {
    launch<cpu::matmul>(stream, args, arithmetic_for(args.a.dtype));
  }
  void sum_rows(TensorView input, GradientSlot sum, Stream& stream) override {
    launch<cpu::sum_rows>(stream, input, sum);
  }
  void add(TensorView from, TensorView to, Stream& stream) override {
    launch<cpu::add>(stream, from, to);
  }
  void scale(const ScaleArgs& args, Stream& stream) override { launch<cpu::scale>(stream, args); }
  void embed(const EmbedArgs& args, Stream& stream) override { launch<cpu::embed>(stream, args); }
  void embed_backward(const EmbedBackwardArgs& args, Stream& stream) override {
    launch<cpu::embed_backward>(stream, args);
  }
  void layer_norm(const LayerNormArgs& args, Stream& stream) override {
    launch<cpu::layer_norm>(stream, args);
  }
  void layer_norm_backward(const LayerNormBackwardArgs& args, Stream& stream) override {
    launch<cpu::layer_norm_backward>(stream, args);
  }
  void attention(const AttentionArgs& args, Stream& stream) override {
    launch<cpu::attention>(stream, args, arithmetic_for(args.qkv.dtype));
  }
  void attention_backward(const AttentionBackwardArgs& args, Stream& stream) override {
    launch<cpu::attention_backward>(stream, args, arithmetic_for(args.forward.qkv.dtype));
  }
  void cross_entropy(const CrossEntropyArgs& args, Stream& stream) override {
    launch<cpu::cross_entropy>(stream, args);
  }
  void nonlinearity(const NonlinearityArgs& args, Stream& stream) override {
    launch<cpu::nonlinearity>(stream, args);
  }
  void swiglu(const SwiGluArgs& args, Stream& stream) override {
    launch<cpu::swiglu>(stream, args);
  }
  void rotate(const RotateArgs& args, Stream& stream) override {
    launch<cpu::rotate>(stream, args);
  }
  void squared_error(const SquaredErrorArgs& args, Stream& stream) override {
    launch<cpu::squared_error>(stream, args);
  }
  void tally_share(const TallyShareArgs& args, Stream& stream) override {
    CpuStream::launch(stream, [=] { args.compute(); });
  }

 private:
  cpu::Arithmetic arithmetic_for(DType dtype) const {
    return paths_.is_on(FastPath::native_bf16, dtype) ? for_bf16_ : cpu::Arithmetic::fp32;
  }

  cpu::Arithmetic for_bf16_;
  std::string objection_;
  FastPathTable paths_;
};

Backend backend_with(int threads, cpu::Arithmetic for_bf16, const std::string& objection) {
  return {.device = std::make_unique<CpuDevice>(threads),
          .optimizer_ops = std::make_unique<CpuOptimizerOps>(
              objection.empty() ? for_bf16 : cpu::Arithmetic::fp32),
          .model_ops = std::make_unique<CpuModelOps>(for_bf16, objection),
          .kernels = cpu::instruction_set()};
}

}  // namespace

Backend cpu::make_backend(int threads, Arithmetic for_bf16) {
  return backend_with(threads, for_bf16, "");
}

Backend make_cpu_backend(int threads, const KernelOptions& options) {
  const bool is_disabled = options.disabled.contains(FastPath::native_bf16);
  return backend_with(threads, cpu::Arithmetic::bf16_pairs,
                      is_disabled ? "as asked" : cpu::objection_to_bf16_pairs());
}

}  // namespace lockstep
