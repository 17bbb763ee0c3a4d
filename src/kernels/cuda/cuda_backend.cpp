#include <fmt/ranges.h>

#include <map>
#include <optional>
#include <set>
#include <span>
#include <utility>

#include "kernels/cuda/cuda_backend.hpp"
#include "kernels/cuda/fast_path_probes.hpp"
#include "kernels/cuda/fused_attention.hpp"
#include "kernels/cuda/kernels.hpp"
#include "kernels/cuda/matmul.hpp"
#include "kernels/cuda/newton_schulz.hpp"
#include "kernels/cuda/plain_attention.hpp"

namespace lockstep::cuda {
namespace {

class CudaOptimizerOps final : public OptimizerOps {
 public:
  void analyse(const AnalyseArgs& args, Stream& stream) override {
    cuda::analyse(args, CudaStream::of(stream));
  }
  void fold(const FoldArgs& args, Stream& stream) override {
    cuda::fold(args, CudaStream::of(stream));
  }
  void sum_by_tensor(const TensorSquaresArgs& args, Stream& stream) override {
    cuda::sum_by_tensor(args, CudaStream::of(stream));
  }
  void checksum(const ChecksumArgs& args, Stream& stream) override {
    cuda::checksum(args, CudaStream::of(stream));
  }
  void add_small_batch(const SmallBatchArgs& args, Stream& stream) override {
    cuda::add_small_batch(args, CudaStream::of(stream));
  }
  void decide(const DecideArgs& args, Stream& stream) override {
    cuda::decide(args, CudaStream::of(stream));
  }
  void prepare_adamw(const UpdatePlan& plan, UpdateCoefficients* coefficients,
                     Stream& stream) override {
    cuda::prepare_adamw(plan, coefficients, CudaStream::of(stream));
  }
  void adamw(const AdamWArgs& args, Stream& stream) override {
    cuda::adamw(args, CudaStream::of(stream));
  }
  void muon_momentum(const MuonMomentumArgs& args, Stream& stream) override {
    cuda::muon_momentum(args, CudaStream::of(stream));
  }
  void normalize(const NormalizeArgs& args, Stream& stream) override {
    cuda::normalize(args, CudaStream::of(stream));
  }
  void newton_schulz(const NewtonSchulzArgs& args, Stream& stream) override {
    if (!cublas_) cublas_.emplace(false);
    cuda::newton_schulz(args, *cublas_, CudaStream::of(stream));
  }
  void muon_update(const MuonUpdateArgs& args, Stream& stream) override {
    cuda::muon_update(args, CudaStream::of(stream));
  }
  void convert(TensorView from, TensorView to, Stream& stream) override {
    cuda::convert(from, to, CudaStream::of(stream));
  }
  void copy_blocks(const CopyBlocksArgs& args, Stream& stream) override {
    cuda::copy_blocks(args, CudaStream::of(stream));
  }
  void accumulate(const AccumulateArgs& args, Stream& stream) override {
    cuda::accumulate(args, CudaStream::of(stream));
  }
  void divide(TensorView values, float divisor, Stream& stream) override {
    cuda::divide(values, divisor, CudaStream::of(stream));
  }
  void store(const StoreArgs& args, Stream& stream) override {
    cuda::store(args, CudaStream::of(stream));
  }

 private:
  /// Muon's, which never takes TF32.
  std::optional<CublasLt> cublas_;
};

class CudaModelOps final : public ModelOps {
 public:
  CudaModelOps(Device& device, const KernelOptions& options, Notify notify)
      : device_(device), options_(options), notify_(std::move(notify)), cublas_(options.tf32) {}

  std::vector<std::string> enable_fast_paths(DType dtype, Stream& stream) override {
    std::vector<std::string> findings;
    if (!tried_.insert(dtype).second) return findings;
    for (const FastPath path : {FastPath::bias, FastPath::gelu, FastPath::gelu_gradient,
                                FastPath::bias_gradient, FastPath::attention}) {
      // cuDNN takes 16-bit types only, and cuBLASLt does not promise the rest as exact as fp32.
      if (dtype == DType::fp32 && path != FastPath::bias) continue;
      if (options_.disabled.contains(path)) {
        paths_.turn_off(path, dtype, "as asked");
      } else if (const std::string fault = try_to_enable(path, dtype, stream); !fault.empty()) {
        paths_.turn_off(path, dtype, fault);
        findings.push_back(
            fmt::format("the fast path {} is not used in {}, and a slower one is: {}",
                        name_of(path), name_of(dtype), fault));
      } else if (!paths_.is_always_taken(path, dtype)) {
        // The probe has then proved nothing.
        paths_.turn_off(path, dtype, "the library has no fast kernel for it");
      }
    }
    return findings;
  }
  std::vector<FastPathStatus> fast_paths(DType dtype) const override {
    return paths_.statuses(dtype);
  }

  void matmul(const MatmulArgs& args, Stream& stream) override {
    matmul_.run(args, CudaStream::of(stream));
  }
  void sum_rows(TensorView input, GradientSlot sum, Stream& stream) override {
    cuda::sum_rows(input, sum, CudaStream::of(stream));
  }
  void add(TensorView from, TensorView to, Stream& stream) override {
    cuda::add(from, to, CudaStream::of(stream));
  }
  void scale(const ScaleArgs& args, Stream& stream) override {
    cuda::scale(args, CudaStream::of(stream));
  }
  void embed(const EmbedArgs& args, Stream& stream) override {
    cuda::embed(without_host_memory(args), CudaStream::of(stream));
  }
  void embed_backward(const EmbedBackwardArgs& args, Stream& stream) override {
    cuda::embed_backward(without_host_memory(args), CudaStream::of(stream));
  }
  void layer_norm(const LayerNormArgs& args, Stream& stream) override {
    cuda::layer_norm(args, CudaStream::of(stream));
  }
  void layer_norm_backward(const LayerNormBackwardArgs& args, Stream& stream) override {
    cuda::layer_norm_backward(args, CudaStream::of(stream));
  }
  void attention(const AttentionArgs& args, Stream& stream) override {
    if (is_fused(args, stream)) return fused_attention_->forward(args, CudaStream::of(stream));
    plain_attention_.forward(args, CudaStream::of(stream));
  }
  void attention_backward(const AttentionBackwardArgs& args, Stream& stream) override {
    if (is_fused(args.forward, stream))
      return fused_attention_->backward(args, CudaStream::of(stream));
    plain_attention_.backward(args, CudaStream::of(stream));
  }
  void cross_entropy(const CrossEntropyArgs& args, Stream& stream) override {
    cuda::cross_entropy(args, CudaStream::of(stream));
  }
  void nonlinearity(const NonlinearityArgs& args, Stream& stream) override {
    cuda::nonlinearity(args, CudaStream::of(stream));
  }
  void swiglu(const SwiGluArgs& args, Stream& stream) override {
    cuda::swiglu(args, CudaStream::of(stream));
  }
  void rotate(const RotateArgs& args, Stream& stream) override {
    cuda::rotate(without_host_memory(args), CudaStream::of(stream));
  }
  void squared_error(const SquaredErrorArgs& args, Stream& stream) override {
    cuda::squared_error(args, CudaStream::of(stream));
  }
  void tally_share(const TallyShareArgs& args, Stream& stream) override {
    cuda::tally_share(args, CudaStream::of(stream));
  }

 private:
  bool is_fused(const AttentionArgs& args, Stream& stream) {
    const DType dtype = args.qkv.dtype;
    if (!paths_.is_on(FastPath::attention, dtype)) return false;
    // cuDNN's own dropout would follow a sequence's place in its micro-batch.
    if (args.dropout.is_on() && !std::exchange(has_met_dropout_, true))
      notify_("attention with dropout takes the plain path, which is slower");
    if (!args.dropout.is_on() && fused_attention_->supports(args) &&
        fuses({args.documents.are_packed(), args.has_window()}, dtype, stream))
      return true;
    if (paths_.is_always_taken(FastPath::attention, dtype)) {
      paths_.note_plain_shape(
          FastPath::attention, dtype,
          fmt::format("{} tokens with heads of {}{}", args.seq_len, args.head_size(),
                      args.dropout.is_on() ? " and dropout" : ""));
    }
    return false;
  }

  /// Probed at the first batch that has them, so that other jobs need not wait for those plans.
  bool fuses(AttentionMasks masks, DType dtype, Stream& stream) {
    if (masks == AttentionMasks{}) return true;
    const auto [entry, is_new] = fuses_.try_emplace({masks, dtype}, false);
    if (!is_new) return entry->second;
    std::string fault = "its result differs from the plain one's";
    try {
      const FastPathTable before = paths_;
      const auto plain = probe_attention(masks, dtype, *this, device_, stream);
      paths_ = before;  // That was no shape of the job's.
      entry->second = true;
      if (agree(probe_attention(masks, dtype, *this, device_, stream), plain, dtype)) return true;
    } catch (const std::exception& error) {
      fault = error.what();
    }
    notify_(fmt::format("attention within {} takes the plain path, which is slower: {}",
                        masks.documents ? "packed documents" : "a sliding window", fault));
    return entry->second = false;
  }

  /// Returns what is wrong with the path, if anything.
  std::string try_to_enable(FastPath path, DType dtype, Stream& stream) {
    try {
      const auto plain = probe(path, dtype, *this, device_, stream);
      if (path == FastPath::attention && !fused_attention_)
        fused_attention_ = make_fused_attention(options_.deterministic_attention, notify_);
      paths_.turn_on(path, dtype);
      if (agree(probe(path, dtype, *this, device_, stream), plain, dtype)) return {};
      return "its result differs from the plain one's";
    } catch (const std::exception& error) {
      return error.what();
    }
  }

  Device& device_;
  KernelOptions options_;
  Notify notify_;
  FastPathTable paths_;
  CublasLt cublas_;
  Matmul matmul_{cublas_, paths_};
  PlainAttention plain_attention_{cublas_};
  std::unique_ptr<FusedAttention> fused_attention_;
  std::set<DType> tried_;
  std::map<std::pair<AttentionMasks, DType>, bool> fuses_;
  bool has_met_dropout_ = false;
};

/// "13.0"
std::string format_version(int number) {
  return fmt::format("{}.{}", number / 1000, number % 1000 / 10);
}

int driver_version() {
  int number = 0;
  check(cudaDriverGetVersion(&number), "reading the driver's version");
  return number;
}

}  // namespace

GpuSurvey survey_gpus() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver) {
    if (driver_version() == 0) return {{}, "no CUDA driver is installed"};
    return {{},
            fmt::format("the driver supports CUDA {}, and this build needs {}",
                        format_version(driver_version()), format_version(CUDART_VERSION))};
  }
  if (status != cudaSuccess) return {{}, cudaGetErrorString(status)};

  GpuSurvey survey{{}, count == 0 ? "no CUDA GPU is visible" : ""};
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, ordinal), "describing a GPU");
    const std::span uuid(reinterpret_cast<const unsigned char*>(&properties.uuid),
                         sizeof properties.uuid);
    survey.gpus.push_back(fmt::format("{:02x}", fmt::join(uuid, "")));
  }
  return survey;
}

GpuStream native_stream(Stream& stream) { return CudaStream::of(stream).handle(); }

void adopt_stream(Stream& stream, GpuStream native) { CudaStream::of(stream).adopt(native); }

Backend make_backend(int ordinal, const KernelOptions& options, const Notify& notify) {
  auto device = std::make_unique<CudaDevice>(ordinal);
  const cudaError_t status = probe_kernels();
  require<DeviceError>(status == cudaSuccess,
                       "this build's kernels cannot run on the {} ({}); name its architecture in "
                       "CMAKE_CUDA_ARCHITECTURES",
                       device->name(), cudaGetErrorString(status));
  auto model_ops = std::make_unique<CudaModelOps>(*device, options, notify);
  return {.device = std::move(device),
          .optimizer_ops = std::make_unique<CudaOptimizerOps>(),
          .model_ops = std::move(model_ops),
          .kernels = fmt::format("CUDA {} on driver {}, {}", format_version(CUDART_VERSION),
                                 format_version(driver_version()), CublasLt::version()),
          .sizes = gpu_work_sizes(options.deterministic_attention)};
}

}  // namespace lockstep::cuda
