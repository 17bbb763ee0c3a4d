#pragma once

#include <optional>
#include <string>
#include <vector>

#include "study/rank_sweep.hpp"
#include "study/scaling_law.hpp"

namespace lockstep {

struct NamedSweep {
  std::string name;
  RankSweep sweep;
};

/// All that a report shows.
struct Study {
  /// Each folder is a run's, or one of `scale`, or else has such folders within it. Throws
  /// InputError.
  static Study find_in(const std::vector<std::string>& folders);

  /// The names of the settings that are not the same in all runs that have them, the varied first.
  std::vector<std::string> differing_settings() const;
  /// Those that sweeps varied; or without a sweep, those differing ones that do not follow another.
  std::vector<std::string> swept_settings() const;

  std::vector<RunLog> runs;
  std::vector<NamedSweep> rank_sweeps;
  std::vector<std::string> varied;
  std::optional<ScalingLaw> law;
};

}  // namespace lockstep
