#pragma once

#include <string>
#include <vector>

#include "core/device.hpp"
#include "core/shape.hpp"
#include "core/tensor_view.hpp"
#include "lockstep/adamw.hpp"
#include "lockstep/parameter.hpp"

// All that a model knows of an optimizer.

namespace lockstep {

struct ParamSpec {
  std::string name;
  Shape shape;
  bool decay = true;
  /// How many times one backward pass finishes its gradient: two for a tied weight.
  int uses = 1;
  /// Rows of zeros that must lie behind a matrix, and as many spare ones behind its gradient.
  Index padding_rows = 0;

  Index size() const { return element_count(shape); }
  Index padding() const { return padding_rows > 0 ? padding_rows * shape.back() : 0; }
  TensorView view(void* data, DType dtype) const { return matrix_view(data, dtype, shape); }
};

/// Where backward puts a gradient. A step's first write replaces what is there, so that nobody has
/// to clear the gradients.
struct GradientSlot {
  TensorView view;
  bool accumulate = false;
};

/// What these calls return is valid in the order of the stream that the model computes on.
class Parameters : public Interface {
 public:
  virtual TensorView weight(ParamId id) = 0;
  /// The caller must write every element of the slot.
  virtual GradientSlot gradient(ParamId id) = 0;
  /// Ends one use of the gradient in this backward pass.
  virtual void finish_gradient(ParamId id) = 0;
  /// Whether `second` lies directly behind `first` in one buffer, and its gradient too. The answer
  /// never changes, and depends on nothing but the model.
  virtual bool are_adjacent(ParamId /*first*/, ParamId /*second*/) const { return false; }
};

}  // namespace lockstep
