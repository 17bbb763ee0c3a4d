#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>

#include "lockstep/tensor.hpp"

namespace lockstep {

/// Asks for room in the optimizer's own flat buffers, which travel between ranks with no copy.
struct Flat {
  Shape shape{};
  DType dtype = DType::fp32;
  /// Spare elements behind the tensor, so that a kernel may round its extent up. They start as
  /// zeros, and are neither measured, updated nor saved. Those of a gradient may be overwritten.
  Index padding = 0;
};

/// A gradient that may lie elsewhere in each step, as an autograd's does. It is shown to the
/// optimizer by ShardedAdamW::lend_gradient(), and cannot go with Reduction::allreduce.
struct Lent {
  DType dtype = DType::fp32;
};

// The same two, under plainer names.
using OptimizerOwned = Flat;
using ExternalGradient = Lent;

/// A tensor to train. Memory that the caller owns must stay where it is while an optimizer has it.
struct Parameter {
  std::string name{};
  std::variant<Tensor, Flat> value{};
  /// Of the same shape, in any of fp32, bf16 and fp16.
  std::variant<Tensor, Flat, Lent> grad{};
  /// The name of one of the optimizer's groups, or empty for none.
  std::string group{};
  bool decay = true;
  /// Keeps an fp32 copy of a 16-bit value. Without one, updates below its last place are lost.
  bool master = true;
  /// Is never updated, and has neither a gradient nor state.
  bool frozen = false;
  /// How many times backward finishes its gradient: two for a tied weight.
  int uses = 1;
  /// Under Options::zero 2 and 3, neighbours with one number, such as a transformer block's, are
  /// all-gathered and reduced together. Without one, neighbours make units of about a bucket's
  /// size.
  std::optional<Index> unit{};
  /// False leaves a frozen parameter out of checkpoints. It must have its value before a load.
  bool saved = true;
};

/// A parameter's position in the list that the optimizer was given.
using ParamId = std::int32_t;

}  // namespace lockstep
