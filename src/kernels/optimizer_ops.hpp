#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "core/device.hpp"
#include "core/random.hpp"
#include "core/tensor_view.hpp"
#include "kernels/step_types.hpp"

namespace lockstep {

// Pointers and views are to device memory.

struct AnalyseArgs {
  Blocks blocks;
  /// Where they are absent, they count as zeros.
  BlockArray gradients;
  BlockStats* stats;
};

struct FoldArgs {
  const BlockStats* from;
  Index count;
  /// One for each kFoldWidth of those.
  BlockStats* to;
};

/// Adds up the blocks' squares for each tensor.
struct TensorSquaresArgs {
  const BlockStats* stats;
  /// Among those. Tensor t has the runs from first_runs[t] to first_runs[t + 1].
  const Range* runs;
  const Index* first_runs;
  Index tensor_count;
  double* squares;
};

/// Ends one of this rank's small batches.
struct SmallBatchArgs {
  /// Of its gradient, in parts.
  const BlockStats* stats;
  Index stats_count;
  /// This rank's so far. With none, a batch has the size 1.
  const LossTally* tallies;
  Index tally_count;
  SmallBatchSums* sums;
};

struct DecideArgs {
  Schedule schedule{};
  LossScaling loss_scaling{};
  double max_norm = 0;
  double skip_spikes = 0;
  /// What backward divided its summed loss by; or 0, if nothing is counted and the `terms` of the
  /// summed gradient weigh the same.
  double nominal_count = 0;
  Index terms = 1;
  /// The caller's, or 0 for the loss scale.
  double gradient_scale = 0;
  /// Of the update rules: an element beyond it, once unscaled and clipped, skips the step.
  double largest_gradient = 0;
  /// For the report, before the schedule.
  const double* lr = nullptr;

  // By rank.
  int ranks = 0;
  const RankEntry* entries = nullptr;
  /// Or null, if the noise scale is not wanted.
  const SmallBatchSums* small_batches = nullptr;

  // Of the whole gradient, in parts.
  Index stats_count = 0;
  const BlockStats* stats = nullptr;

  // By micro-batch.
  Index tally_count = 0;
  const LossTally* tallies = nullptr;

  // By tensor.
  Index tensor_count = 0;
  const TensorOptions* tensors = nullptr;
  const double* ranks_without_gradient = nullptr;
  std::uint64_t* update_counts = nullptr;
  /// Written: the count of updates with this one, or 0 for a tensor that gets none.
  std::uint64_t* update_numbers = nullptr;

  /// Of the summed gradient. They serve only the report, since their last bits may depend on the
  /// ranks.
  const double* tensor_squares = nullptr;
  /// Running means of the tensors' norms, or 0 before the first.
  double* usual_norms = nullptr;
  /// Written, if given.
  double* tensor_norms = nullptr;

  NormHistory* history = nullptr;
  StepFactors* factors = nullptr;
  StepCounters* counters = nullptr;
  StepResult* result = nullptr;
};

/// What an update rule reads of a decided step.
struct UpdatePlan {
  const StepFactors* factors = nullptr;
  const GroupSettings* groups = nullptr;
  Index tensor_count = 0;
  const TensorOptions* tensors = nullptr;
  /// By tensor, from 1. At 0, the tensor and its state must be left untouched.
  const std::uint64_t* update_numbers = nullptr;
  /// Of stochastic rounding.
  std::uint64_t seed = 0;
};

struct AdamWArgs {
  Blocks blocks;
  /// By tensor.
  const UpdateCoefficients* coefficients;
  BlockArray gradients;
  BlockArray weights;
  BlockArray m;
  BlockArray v;
  /// For AMSGrad.
  BlockArray v_max{};
  /// If given, the weights are not read, and become these rounded.
  BlockArray master{};
  // For moments in bf16, as in UpdatePlan. The weights move by the moments as they are stored.
  const std::uint64_t* update_numbers = nullptr;
  std::uint64_t seed = 0;
};

/// Of a run of one matrix's elements.
struct MuonMomentumArgs {
  UpdatePlan plan;
  std::int32_t tensor;
  /// Of the first element, in the matrix.
  Index offset;
  TensorView gradient;
  TensorView momentum;
  /// Receives what is to be orthogonalized: zeros, for a tensor that gets no update.
  TensorView direction;
};

/// Dense matrices of one shape, end to end, in fp32 or bf16.
struct MatrixBatch {
  TensorView first;
  Index count = 1;

  TensorView operator[](Index index) const {
    return {first.address_of(index * first.size()), first.dtype, first.rows, first.cols};
  }
};

struct NormalizeArgs {
  MatrixBatch from;
  MatrixBatch to;
};

/// With G = X X', and P = kLinear + kCubic G + kQuintic G G, next = P X. A matrix with more rows
/// than columns takes G = X' X and next = X P, which is the same with a smaller G.
struct NewtonSchulzArgs {
  MatrixBatch x;
  MatrixBatch next;
  // These two are written on the way.
  MatrixBatch gram;
  MatrixBatch polynomial;
  /// Work space of their shape, in fp32.
  MatrixBatch sums;
  /// A GPU finds the upper half of a symmetric matrix in panels of at least so many rows.
  Index panel_rows = 1024;

  bool is_tall() const { return x.first.rows > x.first.cols; }
};

/// Of a run of one matrix's elements.
struct MuonUpdateArgs {
  UpdatePlan plan;
  std::int32_t tensor;
  // Of the whole matrix.
  Index rows;
  Index cols;
  /// Orthogonalized.
  TensorView direction;
  TensorView weights;
  /// As in AdamWArgs.
  TensorView master;
};

struct CopyBlocksArgs {
  Blocks blocks;
  /// Where it is absent, zeros are written.
  BlockArray from;
  BlockArray to;
  /// Nobody reads the copy soon, so it need not pass through the cache.
  bool is_for_later = false;
};

struct AccumulateArgs {
  /// A row for each.
  TensorView terms;
  /// fp32.
  TensorView sum;
  /// The sum is not read, and starts from +0.
  bool is_first;
};

inline constexpr Index kChecksumWords = 256;

/// Mixes the values, with their positions, into a running checksum. It is the same on every device.
struct ChecksumArgs {
  TensorView values;
  /// kChecksumWords, which start as zeros.
  std::uint64_t* words;

  /// Each word stands for one run of the values.
  constexpr Index runs() const {
    return std::min(Index{kChecksumWords}, ceil_div(values.size(), kBlockSize));
  }
  constexpr Range run(Index word) const {
    return piece_of({0, values.size()}, round_up(ceil_div(values.size(), runs()), kBlockSize),
                    word);
  }
  /// A word takes in the sum of these.
  static constexpr std::uint64_t term(float value, Index position) {
    return Random::scramble(static_cast<std::uint64_t>(position) << 32 |
                            std::bit_cast<std::uint32_t>(value));
  }
  constexpr void absorb(Index word, std::uint64_t sum) const {
    words[word] = Random::scramble(words[word] + sum);
  }
};

/// A few bytes that travel as a kernel's argument, for which the host never waits.
struct StoreArgs {
  template <class T>
  StoreArgs(const T& value, T* target)
      : to(reinterpret_cast<std::byte*>(target)), size(sizeof value) {
    static_assert(sizeof value <= sizeof bytes);
    std::memcpy(bytes.data(), static_cast<const void*>(&value), sizeof value);
  }

  std::array<std::byte, 64> bytes{};
  std::byte* to;
  int size;
};

/// The kernels of the step. Each gives the same bits however its work is split among threads, and
/// rounds to nearest even; but moments in bf16 are rounded stochastically.
class OptimizerOps : public Interface {
 public:
  /// Measures each block, and writes nothing to the gradients.
  virtual void analyse(const AnalyseArgs& args, Stream& stream) = 0;
  /// Runs fold_stats() for each result: one level of a tree whose shape follows the count alone.
  virtual void fold(const FoldArgs& args, Stream& stream) = 0;
  /// Runs sum_tensor_squares() for each tensor.
  virtual void sum_by_tensor(const TensorSquaresArgs& args, Stream& stream) = 0;
  /// Runs add_small_batch() on the device.
  virtual void add_small_batch(const SmallBatchArgs& args, Stream& stream) = 0;
  /// Runs decide_step() on the device.
  virtual void decide(const DecideArgs& args, Stream& stream) = 0;

  /// Runs prepare_adamw() on the device.
  virtual void prepare_adamw(const UpdatePlan& plan, UpdateCoefficients* coefficients,
                             Stream& stream) = 0;
  /// In one pass and in place.
  virtual void adamw(const AdamWArgs& args, Stream& stream) = 0;

  virtual void muon_momentum(const MuonMomentumArgs& args, Stream& stream) = 0;
  /// Divides each matrix by its Frobenius norm, or by 1e-7 if that is more.
  virtual void normalize(const NormalizeArgs& args, Stream& stream) = 0;
  /// One iteration. On a GPU, its bits may depend on how many matrices the batch has.
  virtual void newton_schulz(const NewtonSchulzArgs& args, Stream& stream) = 0;
  virtual void muon_update(const MuonUpdateArgs& args, Stream& stream) = 0;

  // These two copy between any two dtypes of a model.
  virtual void convert(TensorView from, TensorView to, Stream& stream) = 0;
  virtual void copy_blocks(const CopyBlocksArgs& args, Stream& stream) = 0;

  /// Adds the terms to the sum one at a time, from first to last.
  virtual void accumulate(const AccumulateArgs& args, Stream& stream) = 0;
  virtual void divide(TensorView values, float divisor, Stream& stream) = 0;
  virtual void checksum(const ChecksumArgs& args, Stream& stream) = 0;
  virtual void store(const StoreArgs& args, Stream& stream) = 0;
};

}  // namespace lockstep
