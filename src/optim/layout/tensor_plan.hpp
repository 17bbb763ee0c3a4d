#pragma once

#include <compare>
#include <string>

#include "kernels/step_types.hpp"
#include "lockstep/tensor.hpp"

namespace lockstep {

/// How a tensor is stored. Only tensors of one format share a bucket.
struct Format {
  /// First, so that frozen tensors sort last.
  bool frozen = false;
  DType weight_dtype = DType::fp32;
  DType gradient_dtype = DType::fp32;
  /// Has fp32 masters beside its weights.
  bool master = false;
  bool amsgrad = false;
  bool callers_weights = false;
  bool callers_gradients = false;
  /// They are the caller's, and their addresses are given anew in each step.
  bool lent_gradients = false;
  /// For Reduction::ordered.
  bool ordered = false;

  auto operator<=>(const Format&) const = default;
};

/// A parameter that has been checked.
struct TensorPlan {
  std::string name;
  Shape shape;
  Format format{};
  TensorRule rule{};
  int uses = 1;
  /// Where the format says that they are the caller's.
  void* weights = nullptr;
  void* gradients = nullptr;
  /// Spare positions behind it in the layout.
  Index padding = 0;
};

}  // namespace lockstep
