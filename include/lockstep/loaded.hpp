#pragma once

#include <string>
#include <vector>

namespace lockstep {

/// What a checkpoint holds beside the optimizer's state.
struct Loaded {
  std::string extra{};
  /// Each setting that bears on the result and is not as it was saved, in words. The new ones hold.
  std::vector<std::string> changes{};
};

}  // namespace lockstep
