#include "core/cpu_device.hpp"
#include "core/cpu_stream.hpp"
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
  void analyse(const AnalyseArgs& args, Stream& stream) override {
    launch<cpu::analyse>(stream, args);
  }
  void decide(const DecideArgs& args, Stream& stream) override {
    CpuStream::launch(stream, [=] { decide_step<OneThread>(args); });
  }
  void update(const UpdateArgs& args, Stream& stream) override {
    launch<cpu::update>(stream, args);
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
  void store(const StoreArgs& args, Stream& stream) override {
    CpuStream::launch(stream, [=] { std::memcpy(args.to, args.bytes.data(), args.size); });
  }
};

class CpuModelOps final : public ModelOps {
 public:
  void matmul(const MatmulArgs& args, Stream& stream) override {
    launch<cpu::matmul>(stream, args);
  }
  void sum_rows(TensorView input, GradientSlot sum, Stream& stream) override {
    launch<cpu::sum_rows>(stream, input, sum);
  }
  void add(TensorView from, TensorView to, Stream& stream) override {
    launch<cpu::add>(stream, from, to);
  }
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
    launch<cpu::attention>(stream, args);
  }
  void attention_backward(const AttentionBackwardArgs& args, Stream& stream) override {
    launch<cpu::attention_backward>(stream, args);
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
};

}  // namespace

Backend make_cpu_backend(int threads) {
  return {.device = std::make_unique<CpuDevice>(threads),
          .optimizer_ops = std::make_unique<CpuOptimizerOps>(),
          .model_ops = std::make_unique<CpuModelOps>(),
          .kernels = cpu::instruction_set()};
}

}  // namespace lockstep
