#pragma once

#include <optional>
#include <string>
#include <vector>

#include "study/prediction.hpp"

namespace lockstep {

/// The rows of `lockstep plan`.
struct PlanOutput {
  std::vector<Prediction> rows;
  /// Of the whole run.
  std::optional<Index> tokens;
  /// Whether the rows differ in their stage and recomputation.
  bool has_choices;
  DType dtype;
  Index seq_len;

  std::string json() const;
  std::string table() const;
};

}  // namespace lockstep
