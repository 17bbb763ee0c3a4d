#pragma once

#include <array>
#include <cstdint>
#include <limits>

#include "core/host_device.hpp"
#include "core/index.hpp"
#include "core/tensor_view.hpp"
#include "lockstep/adamw.hpp"
#include "lockstep/detail.hpp"

// The plain data of a step. It lives in device memory, so that the host need not wait for it.

namespace lockstep {

inline constexpr Index kBlockSize = 4096;

/// Up to kBlockSize elements of one tensor, which have one owner: the unit of the norm and the
/// update.
struct Block {
  /// Of its first element: in the layout, and in the tensor.
  Index position = 0;
  Index offset = 0;
  std::int32_t tensor = 0;
  std::int32_t length = 0;
};

/// What a kernel works on: part of a layout's table or, with none, the blocks of one array.
struct Blocks {
  const Block* table = nullptr;
  Index count = 0;
  Index array_size = 0;

  static constexpr Blocks of_array(Index size) {
    return {nullptr, ceil_div(size, kBlockSize), size};
  }

  LOCKSTEP_HOST_DEVICE Block operator[](Index index) const {
    if (table != nullptr) return table[index];
    const Range range = piece_of({0, array_size}, kBlockSize, index);
    return {range.begin, range.begin, 0, static_cast<std::int32_t>(range.size())};
  }
};

/// Where the elements of blocks lie: in one array that starts at position `origin` of the layout,
/// or else in an array for each tensor.
struct BlockArray {
  void* flat = nullptr;
  DType dtype = DType::fp32;
  Index origin = 0;
  void* const* by_tensor = nullptr;

  LOCKSTEP_HOST_DEVICE void* start_of(const Block& block) const {
    return by_tensor != nullptr ? by_tensor[block.tensor] : flat;
  }
  LOCKSTEP_HOST_DEVICE Index index_of(const Block& block) const {
    return by_tensor != nullptr ? block.offset : block.position - origin;
  }

  /// Null where there is no array.
  template <class T>
  LOCKSTEP_HOST_DEVICE T* find(const Block& block) const {
    void* start = start_of(block);
    return start != nullptr ? static_cast<T*>(start) + index_of(block) : nullptr;
  }

  LOCKSTEP_HOST_DEVICE TensorView view(const Block& block) const {
    void* data = start_of(block);
    if (data != nullptr) data = static_cast<std::byte*>(data) + index_of(block) * size_of(dtype);
    return {data, dtype, 1, block.length};
  }
};

/// In fp64 the square of any fp32 value is exact, so `sum_squares` neither overflows nor
/// underflows, and is finite exactly when the whole block is.
struct BlockStats {
  double sum_squares = 0;
  double largest = 0;
  /// Of several blocks: the first tensor that is not finite, or else one with the largest element.
  double tensor = 0;
};

/// How many BlockStats one fold makes into one.
inline constexpr Index kFoldWidth = 4096;

/// What a rank's host adds to a step.
struct RankEntry {
  double count = 0;
  double wants_skip = 0;
  double wants_stop = 0;
  double busy_seconds = 0;
  /// Whole numbers, of all that can change between steps and must be the same on all ranks.
  double step_fingerprint = 0;
  double groups_fingerprint = 0;
};

/// Of one rank's small batches in a step, each with a gradient G that is a sum over n examples.
struct SmallBatchSums {
  /// Of |G|^2 / n^2, of 1 / n, and of n.
  double mean_squares = 0;
  double inverse_sizes = 0;
  double sizes = 0;
  double batches = 0;
};

/// A parameter group's settings, of which each update rule reads those that it has a use for.
struct GroupSettings : AdamW {
  Rule rule = Rule::adamw;
  bool nesterov = true;
  MuonScaling muon_scaling = MuonScaling::match_rms_adamw;
  double momentum = 0.95;

  bool operator==(const GroupSettings&) const = default;
};

/// What a parameter asks of the step.
struct TensorOptions {
  std::int32_t group = 0;
  bool decays = true;
  bool frozen = false;

  constexpr bool operator==(const TensorOptions&) const = default;
};

/// What the guard tells the update rules about a step that it lets through.
struct StepFactors {
  /// Turns the summed gradient into that of the mean loss.
  double unscale = 1;
  double clip = 1;
  /// The schedule's, on every group's learning rate.
  double rate = 1;
};

/// What carries over from step to step, beside the tensors.
struct StepCounters {
  std::uint64_t updates = 0;
  std::uint64_t skips = 0;
  std::uint64_t skips_in_a_row = 0;
  /// Updates since the loss scale last moved.
  Index clean_steps = 0;
  float loss_scale = 1;
  /// Running means, whose ratio is the noise scale.
  double gradient_noise = 0;
  double gradient_signal = 0;
};

/// The gradient norms of the last steps, against which a spike is measured.
struct NormHistory {
  static constexpr Index kLength = 128;

  /// A ring.
  std::array<double, kLength> norms{};
  /// Of all that were ever added.
  Index count = 0;

  constexpr Index size() const { return count < kLength ? count : kLength; }
  /// From the oldest.
  constexpr double operator[](Index index) const {
    return norms[(count - size() + index) % kLength];
  }
  constexpr void add(double norm) { norms[count++ % kLength] = norm; }
};

/// A tensor whose gradient norm is so many times its usual one.
struct NormRise {
  /// Or -1.
  std::int32_t tensor = -1;
  float factor = 0;
};

using detail::StepResult;

/// StepReport says what each means.
struct detail::StepResult {
  double loss = 0;
  double count = 0;
  double grad_norm = 0;
  double clip_factor = 1;
  double lr = 0;
  double loss_scale = 1;
  SkipReason skip = SkipReason::none;
  bool stop_requested = false;
  /// Or -1.
  std::int32_t bad_tensor = -1;
  std::int32_t last_bad_tensor = -1;
  std::int32_t slowest_rank = 0;
  double slowest_seconds = 0;
  std::uint64_t skips_in_a_row = 0;
  /// Or 0, if it is no spike.
  double spike_deviations = 0;
  std::array<NormRise, 3> rises{};
  double noise_scale = std::numeric_limits<double>::quiet_NaN();

  constexpr bool skipped() const { return skip != SkipReason::none; }
};

}  // namespace lockstep
