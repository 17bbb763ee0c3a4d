#pragma once

#include <memory>

#include "model/layers/containers.hpp"
#include "model/layers/cross_entropy_head.hpp"
#include "model/param_list.hpp"

namespace lockstep {

/// Layers that predict each next token. It holds no weights: every pass brings them.
struct LanguageModel {
  ParamList params;
  /// From the batch's tokens to one hidden row for each.
  std::unique_ptr<Sequential> trunk = std::make_unique<Sequential>();
  std::unique_ptr<CrossEntropyHead> head;

  void forward(const Pass& pass) const { head->forward(pass, trunk->forward(pass, {})); }
  void backward(const Pass& pass) const { trunk->backward(pass, head->backward(pass, {})); }

  /// Of the token that would follow the batch's last.
  Activation next_logits(const Pass& pass) const {
    const Activation hidden = trunk->forward(pass, {});
    return head->logits(pass, hidden.view.row_range({hidden.view.rows - 1, hidden.view.rows}));
  }
};

}  // namespace lockstep
