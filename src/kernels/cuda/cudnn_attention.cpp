// The one file that sees cuDNN's frontend, which takes long to compile.

#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <string>

namespace lockstep::cuda {
namespace {

std::string runtime_name() { return "libcudart.so." + std::to_string(CUDART_VERSION / 1000); }

/// The frontend tries the runtimes of both CUDA 12 and 13, and gives up if it finds both.
void* open_for_frontend(const std::string& name, int flags) {
  if (name.starts_with("libcudart.") && name != runtime_name()) return nullptr;
  return dlopen(name.c_str(), flags);
}

}  // namespace
}  // namespace lockstep::cuda

#define NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING
#define CUDNN_FRONTEND_SKIP_JSON_LIB
#define dlopen lockstep::cuda::open_for_frontend  // NOLINT(readability-identifier-naming)
#include <cudnn_frontend.h>
#undef dlopen

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <unordered_map>
#include <utility>
#include <vector>

#include "core/cuda/shared_library.hpp"
#include "kernels/cuda/document_runs.hpp"
#include "kernels/cuda/fused_attention.hpp"
#include "kernels/cuda/kernels.hpp"

// The frontend finds cuDNN's functions through this.
void* cudnn_frontend::cudnn_dlhandle = nullptr;

namespace lockstep::cuda {
namespace {

namespace fe = cudnn_frontend;
using Tensor = std::shared_ptr<fe::graph::Tensor_attributes>;

struct Api {
  /// The frontend opens this one by its name alone, which is enough once it is loaded.
  SharedLibrary runtime{runtime_name(), LOCKSTEP_CUDA_LIBRARY_DIR};
  SharedLibrary library{fmt::format("libcudnn.so.{}", CUDNN_MAJOR), LOCKSTEP_CUDNN_LIBRARY_DIR,
                        "cudnnCreate"};
  LOCKSTEP_IMPORT(cudnnCreate);
  LOCKSTEP_IMPORT(cudnnDestroy);
  LOCKSTEP_IMPORT(cudnnGetErrorString);
  LOCKSTEP_IMPORT(cudnnSetStream);
};

const Api& api() {
  static const Api loaded;
  return loaded;
}

cudnnStatus_t destroy(cudnnHandle_t handle) { return api().cudnnDestroy(handle); }

void check_cudnn(cudnnStatus_t status, const char* operation) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  throw Error(fmt::format("cuDNN failed in {}: {}", operation, api().cudnnGetErrorString(status)));
}

void check_cudnn(fe::error_t status, const char* operation) {
  if (status.is_bad())
    throw Error(fmt::format("cuDNN failed in {}: {}", operation, status.get_message()));
}

struct AttentionShape {
  DType dtype;
  Index sequences;
  Index heads;
  Index kv_heads;
  Index seq_len;
  Index head_size;
  /// If so, the sequences are documents of up to `seq_len`, end to end.
  bool is_ragged;
  /// Or 0.
  Index window;

  explicit AttentionShape(const AttentionArgs& args)
      : dtype(args.qkv.dtype),
        sequences(args.qkv.rows / args.seq_len),
        heads(args.heads),
        kv_heads(args.kv_heads()),
        seq_len(args.seq_len),
        head_size(args.head_size()),
        is_ragged(args.documents.are_packed()),
        window(args.has_window() ? args.window : 0) {}

  auto operator<=>(const AttentionShape&) const = default;
};

/// The names by which a graph's tensors get their addresses.
enum Uid : std::uint8_t {
  kQ = 1,
  kK,
  kV,
  kOutput,
  kStats,
  kQGrad,
  kKGrad,
  kVGrad,
  kOutputGrad,
  kQkvOffsets,
  kOutputOffsets,
  kStatsOffsets,
  kQueryLengths,
  kKeyLengths
};

/// What a plan is for: the GPU of a handle, or one that is only described.
struct Target {
  bool deterministic;
  cudnnHandle_t handle = nullptr;
  std::shared_ptr<const fe::DeviceProperties> description{};
  /// Such as 90.
  int architecture = 0;
};

fe::DataType_t io_type_of(DType dtype) {
  switch (dtype) {
    case DType::bf16: return fe::DataType_t::BFLOAT16;
    case DType::fp16: return fe::DataType_t::HALF;
    case DType::fp32:
    case DType::fp64:
    case DType::int32: break;
  }
  reject_dtype(dtype);
}

/// The graph of one pass at one shape.
class AttentionGraph {
 public:
  enum class Direction : bool { forward, backward };

  AttentionGraph(const AttentionShape& shape, Direction direction, const Target& target)
      : shape_(shape) {
    graph_.set_io_data_type(io_type_of(shape.dtype))
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    // First, since each node keeps the architecture that it was made with.
    if (target.description)
      graph_.set_device_properties(target.description).set_sm_version(target.architecture);
    if (shape.is_ragged) {
      for (const Uid uid : {kQkvOffsets, kOutputOffsets, kStatsOffsets})
        offsets_[uid] = table(uid, shape.sequences + 1, fe::DataType_t::INT64);
    }
    direction == Direction::forward ? describe_forward() : describe_backward(target.deterministic);
    check_cudnn(target.description ? graph_.build({fe::HeurMode_t::A})
                                   : graph_.build(target.handle, {fe::HeurMode_t::A}),
                "planning attention");
    check_cudnn(graph_.get_workspace_size(workspace_bytes_), "planning attention");
  }

  Index workspace_bytes() const { return 4 * table_bytes() + workspace_bytes_; }

  /// `first` is the queries' name, and the keys' and values' follow it.
  void bind_qkv(Uid first, TensorView qkv, const AttentionArgs& args) {
    for (const auto part : {AttentionArgs::query, AttentionArgs::key, AttentionArgs::value})
      addresses_[first + static_cast<int>(part)] = qkv.address_of(args.columns_of(part).begin);
  }

  void bind(Uid uid, TensorView view) { addresses_[uid] = view.data; }

  /// `documents` are for a ragged graph.
  void run(const AttentionArgs& args, Range documents, cudnnHandle_t handle, CudaStream& stream) {
    auto* scratch = stream.scratch<std::byte>(workspace_bytes());
    if (shape_.is_ragged) bind_tables(args, documents, scratch, stream);
    bind_qkv(kQ, args.qkv, args);
    bind(kOutput, args.output);
    bind(kStats, args.log_sum_exp);
    check_cudnn(api().cudnnSetStream(handle, stream.handle()), "choosing a stream");
    // The frontend adds entries of its own, and would never bring them up to date.
    auto addresses = addresses_;
    check_cudnn(graph_.execute(handle, addresses, scratch + 4 * table_bytes()), "attention");
  }

 private:
  Index table_bytes() const {
    return shape_.is_ragged ? round_up(bytes_of<Index>(shape_.sequences + 1), 256) : 0;
  }

  void bind_tables(const AttentionArgs& args, Range documents, std::byte* scratch,
                   CudaStream& stream) {
    const auto place = [&](Uid uid) {
      return addresses_[uid] = scratch + (uid - kQkvOffsets) * table_bytes();
    };
    const auto offsets = [&](Uid uid) { return static_cast<Index*>(place(uid)); };
    addresses_[kKeyLengths] = place(kQueryLengths);
    fill_ragged_tables(
        {.starts = args.documents.starts + documents.begin,
         .documents = documents.size(),
         .entries = shape_.sequences,
         .lengths = static_cast<std::int32_t*>(place(kQueryLengths)),
         .offsets = {offsets(kQkvOffsets), offsets(kOutputOffsets), offsets(kStatsOffsets)},
         .widths = {args.qkv.cols, args.output.cols, args.heads}},
        stream);
  }

  Tensor table(Uid uid, Index entries, fe::DataType_t type) {
    return graph_.tensor(fe::graph::Tensor_attributes()
                             .set_uid(uid)
                             .set_data_type(type)
                             .set_dim({entries, 1, 1, 1})
                             .set_stride({1, 1, 1, 1}));
  }

  template <class Attributes>
  Attributes masked(Attributes attributes) {
    attributes.set_causal_mask(true).set_attn_scale(score_scale());
    if (shape_.window > 0 && shape_.window < shape_.seq_len)
      attributes.set_diagonal_band_left_bound(static_cast<int>(shape_.window));
    if (shape_.is_ragged) {
      attributes.set_padding_mask(true)
          .set_seq_len_q(table(kQueryLengths, shape_.sequences, fe::DataType_t::INT32))
          .set_seq_len_kv(table(kKeyLengths, shape_.sequences, fe::DataType_t::INT32));
    }
    return attributes;
  }

  /// cuDNN's order is sequence, head, token, element. In memory a token's row holds all heads, and
  /// queries, keys and values lie side by side.
  Tensor per_token(const Tensor& tensor, Uid uid) const {
    const bool is_alone = uid == kOutput || uid == kOutputGrad;
    const Index heads = is_alone || uid == kQ || uid == kQGrad ? shape_.heads : shape_.kv_heads;
    const Index row = (shape_.heads + (is_alone ? 0 : 2 * shape_.kv_heads)) * shape_.head_size;
    tensor->set_uid(uid)
        .set_dim({shape_.sequences, heads, shape_.seq_len, shape_.head_size})
        .set_stride({shape_.seq_len * row, shape_.head_size, row, 1});
    if (shape_.is_ragged)
      tensor->set_ragged_offset(offsets_.at(is_alone ? kOutputOffsets : kQkvOffsets));
    return tensor;
  }

  Tensor as_stats(const Tensor& tensor) const {
    tensor->set_uid(kStats)
        .set_data_type(fe::DataType_t::FLOAT)
        .set_dim({shape_.sequences, shape_.heads, shape_.seq_len, 1})
        .set_stride({shape_.heads * shape_.seq_len, shape_.seq_len, 1, 1});
    if (shape_.is_ragged) {
      tensor->set_stride({shape_.heads * shape_.seq_len, 1, shape_.heads, 1})
          .set_ragged_offset(offsets_.at(kStatsOffsets));
    }
    return tensor;
  }

  Tensor input() { return graph_.tensor(fe::graph::Tensor_attributes()); }
  static Tensor output(const Tensor& tensor) {
    tensor->set_output(true);
    return tensor;
  }
  float score_scale() const { return 1 / std::sqrt(static_cast<float>(shape_.head_size)); }

  void describe_forward() {
    const auto [result, stats] =
        graph_.sdpa(per_token(input(), kQ), per_token(input(), kK), per_token(input(), kV),
                    masked(fe::graph::SDPA_attributes().set_generate_stats(true)));
    per_token(output(result), kOutput);
    as_stats(output(stats));
  }

  void describe_backward(bool deterministic) {
    const auto [q_grad, k_grad, v_grad] = graph_.sdpa_backward(
        per_token(input(), kQ), per_token(input(), kK), per_token(input(), kV),
        per_token(input(), kOutput), per_token(input(), kOutputGrad), as_stats(input()),
        masked(fe::graph::SDPA_backward_attributes().set_deterministic_algorithm(deterministic)));
    per_token(output(q_grad), kQGrad);
    per_token(output(k_grad), kKGrad);
    per_token(output(v_grad), kVGrad);
  }

  AttentionShape shape_;
  fe::graph::Graph graph_;
  std::int64_t workspace_bytes_ = 0;
  std::map<Uid, Tensor> offsets_;
  std::unordered_map<std::int64_t, void*> addresses_;
};

struct Passes {
  Passes(const AttentionShape& shape, const Target& target)
      : forward(shape, AttentionGraph::Direction::forward, target),
        backward(shape, AttentionGraph::Direction::backward, target) {}

  AttentionGraph forward;
  AttentionGraph backward;
};

/// For batches of one shape: one pair of graphs, or for packed documents one for each RunShape.
class Plans {
 public:
  Plans(AttentionShape shape, const Target& target) {
    if (shape.is_ragged) run_shapes_ = run_shapes(shape.sequences * shape.seq_len, shape.seq_len);
    for (const auto& [documents, longest] : run_shapes_) {
      shape.sequences = documents;
      shape.seq_len = longest;
      passes_.push_back(std::make_unique<Passes>(shape, target));
    }
    if (!shape.is_ragged) passes_.push_back(std::make_unique<Passes>(shape, target));
  }

  /// Calls run(passes, documents) for each part of the batch.
  template <class Run>
  void cover(const Documents& documents, const Run& run) {
    if (!documents.are_packed()) return run(*passes_.front(), Range{});
    for_each_run(documents, run_shapes_,
                 [&](std::size_t shape, Range some) { run(*passes_[shape], some); });
  }

  Index workspace_bytes() const {
    Index bytes = 0;
    for (const auto& passes : passes_)
      bytes =
          std::max({bytes, passes->forward.workspace_bytes(), passes->backward.workspace_bytes()});
    return bytes;
  }

 private:
  std::vector<RunShape> run_shapes_;
  std::vector<std::unique_ptr<Passes>> passes_;
};

class CudnnAttention final : public FusedAttention {
 public:
  CudnnAttention(bool deterministic, Notify notify)
      : deterministic_(deterministic), notify_(std::move(notify)) {
    fe::cudnn_dlhandle = api().library.handle();
    cudnnHandle_t handle = nullptr;
    check_cudnn(api().cudnnCreate(&handle), "start-up");
    handle_.reset(handle);
  }

  bool supports(const AttentionArgs& args) override {
    const auto [entry, is_new] = plans_.try_emplace(AttentionShape(args));
    if (is_new) entry->second = plan(entry->first);
    return entry->second != nullptr;
  }

  void forward(const AttentionArgs& args, CudaStream& stream) override {
    plans_.at(AttentionShape(args))->cover(args.documents, [&](Passes& passes, Range documents) {
      passes.forward.run(args, documents, handle_.get(), stream);
    });
  }

  void backward(const AttentionBackwardArgs& args, CudaStream& stream) override {
    const AttentionArgs& forward = args.forward;
    plans_.at(AttentionShape(forward))
        ->cover(forward.documents, [&](Passes& passes, Range documents) {
          passes.backward.bind(kOutputGrad, args.output_grad);
          passes.backward.bind_qkv(kQGrad, args.qkv_grad, forward);
          passes.backward.run(forward, documents, handle_.get(), stream);
        });
  }

 private:
  std::unique_ptr<Plans> plan(const AttentionShape& shape) {
    try {
      return std::make_unique<Plans>(shape, Target{deterministic_, handle_.get()});
    } catch (const std::exception& error) {
      if (!std::exchange(has_refused_, true)) {
        notify_(fmt::format(
            "attention over {} {}tokens with heads of {} takes the plain path, which is slower: {}",
            shape.seq_len, shape.is_ragged ? "packed " : "", shape.head_size, error.what()));
      }
      return nullptr;
    }
  }

  bool deterministic_;
  Notify notify_;
  bool has_refused_ = false;
  Owned<cudnnHandle_t, destroy> handle_;
  /// Planning takes about a second. Null where it failed.
  std::map<AttentionShape, std::unique_ptr<Plans>> plans_;
};

}  // namespace

std::unique_ptr<FusedAttention> make_fused_attention(bool deterministic, const Notify& notify) {
  return std::make_unique<CudnnAttention>(deterministic, notify);
}

Index plan_fused_attention(const AttentionArgs& args, bool deterministic, const DescribedGpu& gpu) {
  fe::cudnn_dlhandle = api().library.handle();
  const auto description = std::make_shared<fe::DeviceProperties>();
  check_cudnn(description->deserialize({gpu.json.begin(), gpu.json.end()}), "describing a GPU");
  return Plans(AttentionShape(args), {deterministic, nullptr, description, gpu.architecture})
      .workspace_bytes();
}

}  // namespace lockstep::cuda
