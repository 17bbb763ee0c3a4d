#include "optim/guard/step_guard.hpp"

#include <algorithm>

namespace lockstep {
namespace {

std::vector<TensorOptions> tensor_options_of(const ParamLayout& layout) {
  std::vector<TensorOptions> options(layout.tensor_count());
  std::ranges::transform(layout.tensors(), options.begin(), &TensorPlan::options);
  return options;
}

}  // namespace

StepGuard::StepGuard(const StepContext& context, const ParamLayout& layout,
                     const GroupTable& groups)
    : context_(context),
      groups_(groups),
      largest_gradient_(layout.largest_gradient()),
      ledger_(context, layout, groups.options()),
      counts_(context, layout.tensor_count(), groups.options().loss_scaling),
      tensors_(context.device, context.stream, tensor_options_of(layout)),
      update_numbers_(context.device, context.stream,
                      std::vector<std::uint64_t>(layout.tensor_count())),
      factors_(context.device, context.stream, {StepFactors{}}),
      results_(std::make_shared<ResultRing>(context.device, layout.tensor_count())),
      result_(context.device.allocate(results_->slot_bytes())) {}

void StepGuard::enter(const StepOptions& step) {
  ledger_.enter({.count = static_cast<double>(step.count.value_or(0)),
                 .wants_skip = step.skip ? 1.0 : 0.0,
                 .wants_stop = step.stop ? 1.0 : 0.0,
                 .busy_seconds = step.busy_seconds,
                 .step_fingerprint = fingerprint_of(step)},
                groups_.fingerprint_on_device());
}

void StepGuard::decide(const StepOptions& step, Index terms) {
  const Options& options = groups_.options();
  const std::span<const BlockStats> stats = ledger_.gradient_stats(context_.stream);
  const bool is_counted = step.count || options.tallies > 0;
  context_.ops.decide({.schedule = options.schedule,
                       .loss_scaling = counts_.loss_scaling(),
                       .max_norm = step.max_norm.value_or(options.max_norm),
                       .skip_spikes = options.skip_spikes,
                       .nominal_count = is_counted ? options.nominal_count : 0,
                       .terms = options.sum_micro_batches ? context_.world.size() : terms,
                       .gradient_scale = step.gradient_scale.value_or(0),
                       .largest_gradient = largest_gradient_,
                       .lr = &groups_.on_device()->lr,
                       .ranks = context_.world.size(),
                       .entries = ledger_.rank_entries(),
                       .small_batches = ledger_.small_batches(),
                       .stats_count = std::ssize(stats),
                       .stats = stats.data(),
                       .tally_count = options.tallies,
                       .tallies = ledger_.tallies(),
                       .tensor_count = tensors_.size(),
                       .tensors = tensors_.data(),
                       .ranks_without_gradient = ledger_.ranks_without_gradient(),
                       .update_counts = counts_.update_counts_on_device(),
                       .update_numbers = update_numbers_.data(),
                       .tensor_squares = ledger_.tensor_squares(),
                       .usual_norms = counts_.usual_norms_on_device(),
                       .tensor_norms = reinterpret_cast<double*>(result_.as<StepResult>() + 1),
                       .history = counts_.history_on_device(),
                       .factors = factors_.data(),
                       .counters = counts_.counters_on_device(),
                       .result = result_.as<StepResult>()},
                      context_.stream);
  ledger_.clear();
}

UpdatePlan StepGuard::update_plan() const {
  return {factors_.data(), groups_.on_device(),    tensors_.size(),
          tensors_.data(), update_numbers_.data(), groups_.options().seed};
}

}  // namespace lockstep
