#pragma once

#include <string>
#include <vector>

#include "core/param_access.hpp"
#include "core/random.hpp"

namespace lockstep {

/// Fresh values are normal, with this mean and deviation.
struct Init {
  float mean = 0;
  double deviation = 0;
};

/// The parameters that a model's layers declare as they are built, in forward order.
class ParamList {
 public:
  /// Tensors of two or more dimensions decay.
  ParamId declare(std::string name, Shape shape, Init init = {});
  ParamId declare_hidden_matrix(std::string name, Shape shape, Init init);
  /// Those that follow are whole in memory together under ZeRO-2 and ZeRO-3.
  void begin_unit() { ++unit_; }
  /// Declares one more use of a parameter.
  ParamId tie(ParamId id);
  /// Asks for so many rows in all, of which those past the matrix's own are zeros.
  void pad(ParamId id, Index rows) { specs_.at(id).padding_rows = rows - specs_[id].shape.front(); }

  const std::vector<ParamSpec>& specs() const { return specs_; }
  /// The order of exports and hashes, in which each bias follows its weight, as in `transformers`.
  std::vector<ParamId> saved_order() const;
  /// From element `first` on. A function of the generator and the tensor's name alone.
  void fill_fresh(ParamId id, Index first, std::span<float> values, const Random& random) const;

 private:
  std::vector<ParamSpec> specs_;
  std::vector<Init> inits_;
  Index unit_ = 0;
};

}  // namespace lockstep
