#pragma once

#include <functional>
#include <string>

#include "kernels/backend.hpp"
#include "optim/step_context.hpp"

namespace lockstep::doctor {

struct Finding {
  std::string check;
  /// The first, with its rank; empty if the check passed everywhere.
  std::string fault;
};

using Report = std::function<void(const Finding&)>;

// All are collective, cover every dtype, and go on past a fault.

/// The model's kernels, on whichever paths are enabled. If `fast`, only those that have a fast
/// path.
void check_kernels(const HostGroup& world, const Backend& backend, bool fast, const Report& report);
/// Whether attention's backward, run twice over so many tokens, gives the same bits.
void check_attention_repeats(const HostGroup& world, const Backend& backend, Index seq_len,
                             const Report& report);
void check_collectives(const StepContext& context, const Report& report);
/// The optimizer's kernels, through clipped and skipped steps under the reference check.
void check_step(const StepContext& context, const Report& report);

}  // namespace lockstep::doctor
