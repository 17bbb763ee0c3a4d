#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/options.hpp"
#include "optim/layout/param_layout.hpp"
#include "optim/step_context.hpp"
#include "optim/verify/reference_math.hpp"

namespace lockstep {

class SampleSender;
class Storage;

/// One array of state, with an element for each of a parameter's. It starts as zeros.
struct StateSlot {
  /// In checkpoints, which is for good.
  std::string_view name;
  /// In errors, such as "the first moment m".
  std::string_view description;
  /// In bf16, the rule must round stochastically.
  DType dtype = DType::fp32;
  bool may_be_negative = true;
};

inline constexpr std::size_t kMostStateSlots = 4;

/// Blocks whose state this rank holds.
struct UpdateArrays {
  Blocks blocks;
  /// Summed over the ranks, and neither unscaled nor clipped.
  BlockArray gradients;
  BlockArray weights;
  /// If given, it is what is updated, and the weights become it rounded.
  BlockArray master;
  std::array<BlockArray, kMostStateSlots> slots;
};

/// What an updater runs on. All of it outlives the updater.
struct UpdaterContext : StepContext {
  const Storage& storage;
  /// That of all collectives.
  Stream& comm_stream;
};

/// What a rule that transforms whole tensors keeps of a checked step. The reference check cannot
/// repeat such a transform on a sample, and so checks what went in and what was done with the
/// result.
class TransformTrace : public Interface {
 public:
  struct Ends {
    DType dtype = DType::fp32;
    std::vector<double> input;
    std::vector<double> output;
  };

  /// Collective, after the update. Checks the transform itself, and returns the first mismatch.
  virtual std::string verify(SampleSender& sender) = 0;
  /// After that, for a piece of the sample. They are empty on any rank but 0.
  virtual const Ends& ends_of(std::size_t piece) const = 0;
};

/// An update rule at work on a device. It queues work on the compute stream.
class Updater : public Interface {
 public:
  /// Before check `number`, for a rule that transforms whole tensors: traces the coming update.
  virtual std::shared_ptr<TransformTrace> trace(const std::vector<Piece>& /*sample*/,
                                                Index /*number*/, Index /*most_bytes*/) {
    return nullptr;
  }
  /// Once in each step, after the guard has decided. Such a rule does all of its work here.
  virtual void prepare() = 0;
  /// For each bucket. In a skipped step too: only the device knows that it is one.
  virtual void apply(const UpdateArrays& arrays) = 0;
};

/// A run of one tensor's elements in a checked step, in fp64.
struct ReferenceUpdate {
  /// With the scheduled rate, and no decay for a tensor that has none.
  GroupSettings settings;
  /// Of the whole tensor.
  Shape shape;
  /// From 1.
  std::uint64_t number = 1;
  /// Unscaled and clipped.
  std::vector<double> gradient;
  /// What the step made of the earlier slots, which have been checked.
  std::vector<std::vector<double>> new_slots;
  /// With a TransformTrace, what came out of the transform.
  std::vector<double> transformed;
};

/// An optimizer's arithmetic. It holds no data, and lasts as long as the program.
class UpdateRule : public Interface {
 public:
  /// No two have the same.
  virtual std::string_view name() const = 0;
  virtual std::span<const StateSlot> slots() const = 0;
  /// A step with a larger element, once unscaled and clipped, could overflow the state and is
  /// skipped.
  virtual double largest_gradient() const = 0;
  /// The most device memory that its updater takes on any rank.
  virtual Index staging_bytes(const ParamLayout& /*layout*/, const Options& /*options*/) const {
    return 0;
  }
  /// And the most host memory that a TransformTrace takes.
  virtual Index trace_bytes(const ParamLayout& /*layout*/, const Options& /*options*/) const {
    return 0;
  }
  /// Collective. `plan` points to device memory, which outlives the updater.
  virtual std::unique_ptr<Updater> make_updater(const UpdaterContext& context,
                                                const UpdatePlan& plan) const = 0;

  // The reference: what must become of the `old` values. It shares no code with the updater.

  virtual std::vector<reference::Expected> expect_slot(std::size_t slot,
                                                       std::span<const double> old,
                                                       const ReferenceUpdate& update) const = 0;
  virtual std::vector<reference::Expected> expect_transform_input(
      const ReferenceUpdate& /*update*/) const {
    return {};
  }
  virtual std::vector<reference::Expected> expect_master(std::span<const double> old,
                                                         const ReferenceUpdate& update) const = 0;
};

}  // namespace lockstep
