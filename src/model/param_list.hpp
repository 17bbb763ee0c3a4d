#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/param_access.hpp"
#include "core/random.hpp"
#include "model/tuning.hpp"

namespace lockstep {

/// Fresh values are normal, with this mean and deviation; or uniform, within `bound` of 0.
struct Init {
  float mean = 0;
  double deviation = 0;
  double bound = 0;
};

/// A linear layer inside the blocks.
struct LinearModule {
  std::string name;
  ParamId weight;
  /// Its weight is [inputs, outputs], as GPT-2's are.
  bool has_inputs_first;
};

/// The adapter of one such layer.
struct LoraMatrices {
  /// [rank, inputs]
  ParamId a;
  /// [outputs, rank]
  ParamId b;
  float scale;
  DropoutSite dropout;
};

/// The parameters that a model's layers declare as they are built, in forward order.
class ParamList {
 public:
  ParamList() = default;
  /// With LoRA, all but the adapters are frozen.
  explicit ParamList(Lora lora) : lora_(std::move(lora)) {}

  /// Tensors of two or more dimensions decay.
  ParamId declare(std::string name, Shape shape, Init init = {});
  ParamId declare_hidden_matrix(std::string name, Shape shape, Init init);
  /// Declares the layer's adapter, if it is a target.
  std::optional<LoraMatrices> add_linear(const LinearModule& linear);
  DropoutSite declare_dropout(float rate) { return {rate, rate > 0 ? dropout_sites_++ : 0}; }
  /// Those that follow are whole in memory together under ZeRO-2 and ZeRO-3.
  void begin_unit() { ++unit_; }
  /// Declares one more use of a parameter.
  ParamId tie(ParamId id);
  /// Asks for so many rows in all, of which those past the matrix's own are zeros.
  void pad(ParamId id, Index rows) { specs_.at(id).padding_rows = rows - specs_[id].shape.front(); }

  const std::vector<ParamSpec>& specs() const { return specs_; }
  const std::vector<LinearModule>& linears() const { return linears_; }
  /// Those that are trained, in the order of exports and hashes: each bias follows its weight, as
  /// in `transformers`.
  std::vector<ParamId> saved_order() const;
  /// From element `first` on. A function of the generator and the tensor's name alone.
  void fill_fresh(ParamId id, Index first, std::span<float> values, const Random& random) const;

 private:
  std::vector<ParamSpec> specs_;
  std::vector<Init> inits_;
  std::vector<LinearModule> linears_;
  Lora lora_;
  Index unit_ = 0;
  Index dropout_sites_ = 0;
};

}  // namespace lockstep
