#pragma once

#include <optional>

#include "core/index.hpp"

namespace lockstep {

/// A number of steps, or a share of all of a run's.
struct StepSpan {
  Index steps = 0;
  std::optional<double> share{};

  Index of(Index all) const;
};

/// How far a run has come.
struct Progression {
  Index steps = 0;
  /// Of all those steps' batches.
  Index tokens = 0;
  /// The place in the data, in tokens, which a change of sources can set back.
  Index position = 0;
};

/// How long a run is, as its user has stated it. At most one of the first three is given.
struct Budget {
  static constexpr Index kUsualSteps = 2000;
  /// With the batch, a position in the series of sequences must fit an Index.
  static constexpr Index kMostSteps = Index{1} << 38;

  std::optional<Index> steps{};
  std::optional<Index> tokens{};
  std::optional<double> epochs{};
  StepSpan warmup{100};
  std::optional<StepSpan> decay{};
  /// What earlier jobs have spent of it, perhaps in steps of another size.
  Progression spent{};

  /// As many as cover it. Throws InputError.
  Index steps_for(Index global_batch, Index seq_len, Index sequences_per_epoch) const;
};

}  // namespace lockstep
