#pragma once

#include <optional>
#include <string>
#include <utility>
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
  /// See Parameter::unit.
  std::optional<Index> unit{};
  /// The weight of a linear layer inside the model, as Muon takes them.
  bool is_hidden_matrix = false;
  bool frozen = false;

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

class WeightLease;

/// What a layer sees of its parameters. All is in the order of the stream that the model computes
/// on.
class ParamAccess : public Interface {
 public:
  // These never wait, and need no weights in memory.

  virtual const Shape& shape(ParamId id) const = 0;
  virtual bool requires_grad(ParamId id) const = 0;
  /// Whether the next parameter lies directly behind this one, and its gradient too. The answer
  /// never changes, and depends on nothing but the model.
  virtual bool is_followed_by_next(ParamId /*id*/) const { return false; }
  /// A hint that acquire() will soon follow. It may come more than once.
  virtual void prefetch(ParamId /*id*/) {}

  /// Waits for the weights of `count` parameters that follow each other, and gives them as one
  /// matrix: matrices row below row, and vectors end to end.
  WeightLease acquire(ParamId first, int count = 1);
  /// Empty for none.
  WeightLease acquire(std::optional<ParamId> id);

  /// After a forward pass that no backward will follow, and on a rank that had none to run.
  virtual void end_inference() {}

  // Only for a parameter that requires a gradient.

  /// The caller must write every element of the slot.
  virtual GradientSlot gradient(ParamId id) = 0;
  /// The gradient-ready hook: ends one use of the gradient in this backward pass.
  virtual void gradient_ready(ParamId id) = 0;
  /// As acquire() joins the weights.
  GradientSlot gradients(ParamId first, int count);

 private:
  friend class WeightLease;

  virtual TensorView lend_weight(ParamId id) = 0;
  /// Once for each loan. Kernels that are already queued may still read the weight.
  virtual void release_weight(ParamId /*id*/) noexcept {}
  TensorView joined(TensorView front, TensorView next, ParamId id) const;
};

/// Weights that kernels may be given for as long as this lives.
class WeightLease {
 public:
  WeightLease(WeightLease&& other) noexcept
      : access_(other.access_),
        first_(other.first_),
        count_(std::exchange(other.count_, 0)),
        view_(other.view_) {}
  WeightLease& operator=(WeightLease&&) = delete;
  ~WeightLease() {
    for (int i = 0; i < count_; ++i) access_.release_weight(first_ + i);
  }

  /// Not of a temporary, which would be released before its kernel is queued.
  TensorView view() const& { return view_; }
  TensorView view() const&& = delete;

 private:
  friend class ParamAccess;
  WeightLease(ParamAccess& access, ParamId first) : access_(access), first_(first) {}

  ParamAccess& access_;
  ParamId first_;
  int count_ = 0;
  TensorView view_;
};

}  // namespace lockstep
