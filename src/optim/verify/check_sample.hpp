#pragma once

#include <vector>

#include "lockstep/options.hpp"
#include "optim/layout/param_layout.hpp"

namespace lockstep {

/// Few enough for their values, in fp64, to stay in the cache.
inline constexpr Index kLongestCheckedPiece = Index{1} << 16;

/// Which elements each reference check takes: all, if Options::check_bytes allows.
///
/// Otherwise half of the budget is a window that moves through every rank's shards, and so comes to
/// each element in the end. The other half goes to the tensors in turn, at changing places.
class CheckSample {
 public:
  CheckSample(const ParamLayout& layout, const Options& options);

  bool is_whole() const { return window_ == 0; }
  /// At most, in one check.
  Index size() const {
    return is_whole() ? whole_size_ : window_ * layout_.ranks() + tensors_at_once_ * run_;
  }
  /// How many checks it takes to see every element.
  Index period() const {
    return is_whole() ? 1 : ceil_div(trained_.end / layout_.ranks(), window_);
  }

  /// For check `number`, counted from 0; by position.
  std::vector<Piece> pieces(Index number) const;

 private:
  const ParamLayout& layout_;
  Range trained_;
  Index whole_size_ = 0;
  Index window_ = 0;
  Index tensors_at_once_ = 0;
  /// Of each of those tensors.
  Index run_ = 0;
};

}  // namespace lockstep
