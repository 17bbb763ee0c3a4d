#pragma once

#include <functional>
#include <memory>

#include "core/device.hpp"
#include "lockstep/tensor.hpp"

namespace lockstep {

struct ForwardContext;

/// A tensor on loan from an ActivationPool, to which it returns with its last copy.
struct Activation {
  TensorView view;
  std::shared_ptr<const Buffer> memory;
  /// If set, backward can get the same values from this, and so need not keep them. It works until
  /// the backward of the layer that made them.
  std::function<Activation(const ForwardContext&)> recompute{};
  /// Set if a caller of the public layers has it too, who may not see it change.
  std::shared_ptr<const Tensor> tensor{};

  /// Whether another Activation sees this memory too.
  bool is_shared() const { return tensor || memory.use_count() > 1; }
};

/// Recycles the memory of one stream's activations, where stream order makes that safe at once.
/// After the first micro-batch of each kind it allocates nothing.
class ActivationPool {
 public:
  explicit ActivationPool(Device& device);

  /// Its memory would hold `most_rows`, so that short micro-batches and long ones can share it.
  Activation take(DType dtype, Index rows, Index cols, Index most_rows);
  Index bytes() const { return bytes_; }

 private:
  struct Shelves;

  Device& device_;
  /// A loan that outlives them frees its memory.
  std::shared_ptr<Shelves> shelves_;
  Index bytes_ = 0;
};

}  // namespace lockstep
