#pragma once

#include <optional>

#include "lockstep/sharded_adamw.hpp"

namespace lockstep::detail {

/// What Lockstep's own layers ask of an optimizer, and users need not.
struct OptimizerInternals {
  const ShardedAdamW& optimizer;

  /// Of the parameter whose gradient is that very tensor of the caller's, if there is one.
  std::optional<ParamId> find_by_gradient(const Tensor& gradient) const;
  /// Under ZeRO-2 and ZeRO-3, whether gradient() has been called in this micro-batch.
  bool has_claimed_gradient(ParamId id) const;
  bool is_frozen(ParamId id) const;
  int zero_stage() const;
  /// Whether the next parameter's Flat weight and gradient lie directly behind this one's.
  bool is_followed_by_next(ParamId id) const;
};

}  // namespace lockstep::detail
