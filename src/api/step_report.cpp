#include "lockstep/step_report.hpp"

#include <cmath>

#include "api/report_source.hpp"

namespace lockstep {

const StepResult& StepReport::result() const {
  if (!result_) result_ = std::make_shared<const StepResult>(source_->results->read(ticket_));
  return *result_;
}

double StepReport::grad_norm() const { return result().grad_norm; }
double StepReport::clip_factor() const { return result().clip_factor; }
double StepReport::loss_scale() const { return result().loss_scale; }
double StepReport::lr() const { return result().lr; }
double StepReport::count() const { return result().count; }
double StepReport::loss() const { return result().loss; }
SkipReason StepReport::skip_reason() const { return result().skip; }
bool StepReport::stop_requested() const { return result().stop_requested; }
int StepReport::slowest_rank() const { return result().slowest_rank; }
double StepReport::slowest_seconds() const { return result().slowest_seconds; }
std::uint64_t StepReport::skips_in_a_row() const { return result().skips_in_a_row; }

std::optional<double> StepReport::noise_scale() const {
  return std::isnan(result().noise_scale) ? std::nullopt : std::optional(result().noise_scale);
}

std::vector<double> StepReport::grad_norms() const { return source_->results->read_norms(ticket_); }

std::string StepReport::bad_tensor() const {
  const std::int32_t tensor = result().bad_tensor;
  return tensor >= 0 ? source_->names[tensor] : "";
}

std::string StepReport::last_bad_tensor() const {
  const std::int32_t tensor = result().last_bad_tensor;
  return tensor >= 0 ? source_->names[tensor] : "";
}

std::optional<Spike> StepReport::spike() const {
  if (result().spike_deviations == 0) return std::nullopt;
  Spike spike{result().spike_deviations};
  for (const auto& [tensor, factor] : result().rises) {
    if (tensor >= 0) spike.rises.emplace_back(source_->names[tensor], factor);
  }
  return spike;
}

}  // namespace lockstep
