#pragma once

#include "model/layers/layer.hpp"
#include "model/param_list.hpp"

namespace lockstep {

/// scale * B A dropout(x), which a Linear adds to some columns of its output.
class LoraBranch {
 public:
  LoraBranch(const LoraMatrices& matrices, Index projection)
      : matrices_(matrices), projection_(projection) {}

  /// Which of its Linear's it adapts.
  Index projection() const { return projection_; }
  void add_output(const ForwardContext& context, const Activation& input, TensorView output);
  /// It writes the gradients of A and B too.
  void add_input_grad(const ForwardContext& context, const Activation& input,
                      TensorView output_grad, TensorView input_grad);
  void prefetch(const ForwardContext& context) const {
    context.prefetch(matrices_.a);
    context.prefetch(matrices_.b);
  }

 private:
  Activation after_dropout(const ForwardContext& context, const Activation& input) const;
  /// scale * rows * matrix, or its transpose: a row of the rank's length for each token.
  Activation narrowed(const ForwardContext& context, TensorView rows, TensorView matrix,
                      bool transposes) const;

  LoraMatrices matrices_;
  Index projection_;
  Activation hidden_;
};

}  // namespace lockstep
