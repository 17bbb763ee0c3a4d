#pragma once

#include <array>
#include <cstdint>

#include "core/cuda/cuda_device.hpp"
#include "kernels/model_ops.hpp"
#include "kernels/optimizer_ops.hpp"

// Each of these queues kernels. OptimizerOps and ModelOps say what those of the same name compute.
// Every output has one writer, and every sum an order that follows from the shapes alone.

namespace lockstep::cuda {

/// A kernel is given no address that it could not read.
template <class Args>
Args without_host_memory(Args args) {
  args.documents.host_starts = nullptr;
  return args;
}

/// Whether the program holds code that the current GPU can run.
cudaError_t probe_kernels();

void analyse(const AnalyseArgs& args, CudaStream& stream);
void fold(const FoldArgs& args, CudaStream& stream);
void sum_by_tensor(const TensorSquaresArgs& args, CudaStream& stream);
void checksum(const ChecksumArgs& args, CudaStream& stream);
void add_small_batch(const SmallBatchArgs& args, CudaStream& stream);
void decide(const DecideArgs& args, CudaStream& stream);
void prepare_adamw(const UpdatePlan& plan, UpdateCoefficients* coefficients, CudaStream& stream);
void adamw(const AdamWArgs& args, CudaStream& stream);
void muon_momentum(const MuonMomentumArgs& args, CudaStream& stream);
void normalize(const NormalizeArgs& args, CudaStream& stream);
void muon_update(const MuonUpdateArgs& args, CudaStream& stream);
/// Fills all of each symmetric matrix from the upper half of its fp32 `sums`. With a `gram`, they
/// are its square, and the result is NewtonSchulzArgs::polynomial.
void symmetrize(MatrixBatch sums, TensorView gram, MatrixBatch result, CudaStream& stream);
void copy_blocks(const CopyBlocksArgs& args, CudaStream& stream);
void accumulate(const AccumulateArgs& args, CudaStream& stream);
void divide(TensorView values, float divisor, CudaStream& stream);
void store(const StoreArgs& args, CudaStream& stream);

void convert(TensorView from, TensorView to, CudaStream& stream);
void add(TensorView from, TensorView to, CudaStream& stream);
/// Adds the rows of `terms` from first to last in fp32, and rounds once.
void sum_in_order(TensorView terms, TensorView sum, CudaStream& stream);
/// Rounds the fp32 `sums`, which may be c itself, into c, with the bias and args.start() added.
void finish_matmul(TensorView sums, const MatmulArgs& args, CudaStream& stream);

void scale(const ScaleArgs& args, CudaStream& stream);
void sum_rows(TensorView input, GradientSlot sum, CudaStream& stream);
void embed(const EmbedArgs& args, CudaStream& stream);
void embed_backward(const EmbedBackwardArgs& args, CudaStream& stream);
void layer_norm(const LayerNormArgs& args, CudaStream& stream);
void layer_norm_backward(const LayerNormBackwardArgs& args, CudaStream& stream);
void nonlinearity(const NonlinearityArgs& args, CudaStream& stream);
void swiglu(const SwiGluArgs& args, CudaStream& stream);
void rotate(const RotateArgs& args, CudaStream& stream);
void cross_entropy(const CrossEntropyArgs& args, CudaStream& stream);
void squared_error(const SquaredErrorArgs& args, CudaStream& stream);
void tally_share(const TallyShareArgs& args, CudaStream& stream);

/// Some of the heads of a batch, which are numbered sequence by sequence.
struct HeadRange {
  Index seq_len;
  Index heads_per_sequence;
  Index head_size;
  Range heads;
  /// How many neighbouring heads share one place among the tokens. `heads` holds whole groups.
  Index group_size = 1;
};

/// From a row per token, which may have padding, to a dense matrix per head; and back, where the
/// heads of a group are summed.
void split_heads(const HeadRange& range, TensorView tokens, float* heads, CudaStream& stream);
void merge_heads(const HeadRange& range, const float* heads, TensorView tokens, CudaStream& stream);
/// `scores` is a stack of those heads' square fp32 matrices. Each row becomes the softmax of its
/// part that its query sees, and zero elsewhere.
void causal_softmax(const HeadRange& range, const AttentionArgs& args, TensorView scores,
                    CudaStream& stream);
/// Dropout on such a stack, up to the diagonals.
void drop_scores(const HeadRange& range, const DropoutMask& mask, TensorView scores,
                 CudaStream& stream);
/// Turns the gradient of that softmax's output into that of its input.
void causal_softmax_backward(TensorView probabilities, float* grads, CudaStream& stream);

/// What cuDNN reads of some documents in a row. Those past the last are empty.
struct RaggedTables {
  /// Of the first row of each, and of the end.
  const std::int32_t* starts;
  Index documents;
  /// The lengths' number. Each list of offsets has one more.
  Index entries;
  std::int32_t* lengths;
  /// In elements, for tensors whose rows have each of these widths.
  std::array<Index*, 3> offsets;
  std::array<Index, 3> widths;
};
void fill_ragged_tables(const RaggedTables& tables, CudaStream& stream);

/// A word of pinned memory through which a stream tells the host, with no call into CUDA, how far
/// it has come: a count of changes, and below it a code.
using Beacon = std::uint64_t;
inline constexpr Beacon kBeaconCodes = 256;
void signal(Beacon* beacon, std::uint8_t code, CudaStream& stream);

}  // namespace lockstep::cuda
