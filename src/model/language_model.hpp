#pragma once

#include <memory>
#include <utility>

#include "model/layers/containers.hpp"
#include "model/layers/cross_entropy_head.hpp"
#include "model/param_list.hpp"

namespace lockstep {

/// Layers that predict each next token. It holds no weights: each ForwardContext brings them.
struct LanguageModel {
  ParamList params;
  /// From the batch's tokens to one hidden row for each.
  std::unique_ptr<Sequential> trunk = std::make_unique<Sequential>();
  std::unique_ptr<CrossEntropyHead> head{};

  void forward(const ForwardContext& context) const {
    Activation hidden = trunk->forward(context, {});
    head->prefetch(context);
    head->forward(context, std::move(hidden));
  }
  void backward(const ForwardContext& context) const {
    trunk->backward(context, head->backward(context, {}));
  }

  /// Of the token that would follow the batch's last.
  Activation next_logits(const ForwardContext& context) const {
    const Activation hidden = trunk->forward(context, {});
    return head->logits(context, hidden.view.row_range({hidden.view.rows - 1, hidden.view.rows}));
  }
};

}  // namespace lockstep
