#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/device.hpp"
#include "core/tensor_view.hpp"

// All that a model and an optimizer know of each other.

namespace lockstep {

using Shape = std::vector<Index>;

/// The product of the extents. Throws if one is negative, or if the bytes would not fit an Index.
Index element_count(const Shape& shape);
/// "[3, 4]"
std::string format_shape(const Shape& shape);

struct ParamSpec {
  std::string name;
  Shape shape;
  bool decay = true;
  /// How many times one backward pass finishes its gradient: two for a tied weight.
  int uses = 1;

  Index size() const { return element_count(shape); }
  /// `data` as this tensor: its last dimension gives the columns.
  TensorView view(void* data, DType dtype) const;
};

/// A parameter's position in the list of specs, which is in forward order.
using ParamId = std::int32_t;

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
};

/// The summed loss of some tokens, and how many of them counted.
struct LossTally {
  double loss = 0;
  double tokens = 0;
};

}  // namespace lockstep
