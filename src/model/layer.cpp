#include "model/layer.hpp"

#include <utility>

#include "core/error.hpp"

namespace lockstep {

Activation Pass::writable(Activation value) const {
  if (!value.is_shared()) return value;
  Activation copy = activation(value.view.cols, value.view.dtype);
  stream.copy(copy.view.data, value.view.data, value.view.bytes());
  return copy;
}

Activation release(Activation& kept) {
  require(kept.memory != nullptr, "backward needs a training forward pass before it");
  return std::exchange(kept, {});
}

}  // namespace lockstep
