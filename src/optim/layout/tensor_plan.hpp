#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "kernels/step_types.hpp"
#include "lockstep/tensor.hpp"

namespace lockstep {

class UpdateRule;

/// Whose memory an array is.
enum class Owner : std::uint8_t {
  optimizer,
  caller,
  /// The caller's, at an address that is given anew in each step. Only for gradients.
  caller_per_step,
};

/// How a tensor is stored and updated. Only tensors of one format share a bucket.
struct Format {
  DType weight_dtype = DType::fp32;
  DType gradient_dtype = DType::fp32;
  /// Has fp32 masters beside its weights.
  bool master = false;
  /// Null for a frozen tensor.
  const UpdateRule* rule = nullptr;
  Owner weights = Owner::optimizer;
  Owner gradients = Owner::optimizer;

  bool frozen() const { return rule == nullptr; }
  bool operator==(const Format&) const = default;
};

/// A parameter that has been checked.
struct TensorPlan {
  std::string name;
  Shape shape;
  Format format{};
  TensorOptions options{};
  int uses = 1;
  /// Where the format says that they are the caller's.
  void* weights = nullptr;
  void* gradients = nullptr;
  /// Spare positions behind it in the layout.
  Index padding = 0;
  std::optional<Index> unit{};
  bool saved = true;
};

}  // namespace lockstep
