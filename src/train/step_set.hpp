#pragma once

#include <string>
#include <vector>

#include "core/index.hpp"

namespace lockstep {

/// Some steps of a run, which count from 1.
class StepSet {
 public:
  void add(Range steps);

  bool contains(Index step) const;
  /// "5-7,9"
  std::string text() const;

 private:
  /// In order, and apart.
  std::vector<Range> ranges_;
};

}  // namespace lockstep
