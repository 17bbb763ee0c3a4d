#include "train/metrics.hpp"

#include <algorithm>
#include <cmath>
#include <map>

#include "io/json.hpp"

namespace lockstep {
namespace {

void add_validation(nlohmann::ordered_json& line, const Validation& validation) {
  line["val_loss"] = validation.loss;
  if (!validation.by_source.empty()) line["val_losses"] = validation.by_source;
}

/// "model.layers.3" for all within that block.
std::string layer_of(std::string name) {
  if (name.starts_with(kLoraPrefix)) name.erase(0, kLoraPrefix.size());
  const std::size_t number = name.find_first_of("0123456789");
  return name.substr(0, number != std::string::npos ? name.find('.', number) : name.rfind('.'));
}

}  // namespace

nlohmann::ordered_json metrics_of(const StepRecord& record, const StepConstants& constants) {
  // A number that is not finite is written as null.
  const StepReport& report = record.report;
  nlohmann::ordered_json line = {
      {"step", record.step},
      {"loss", report.count() == 0 ? Json() : Json(report.loss())},
      {"grad_norm", report.grad_norm()},
      {"clip_factor", report.clip_factor()},
      {"lr", report.lr()},
      {"loss_scale", report.loss_scale()},
      {"skipped", report.skipped()},
      {"step_ms", 1e3 * record.seconds},
      {"tokens_per_s", static_cast<double>(record.tokens) / record.seconds},
      {"target_tokens", std::llround(report.count())},
      {"tokens", record.spent.tokens},
      {"flops", record.spent.flops},
      {"epoch", record.epoch}};
  if (constants.has_noise_scale) line["noise_scale"] = report.noise_scale().value_or(NAN);
  for (std::size_t work = 0; work < kWorkNames.size(); ++work)
    line["phase_ms"][kWorkNames[work]] = std::round(1e6 * record.phases.by_work[work]) / 1e3;
  line["bytes_sent"] = std::llround(constants.bytes_sent);
  const bool is_timed = report.slowest_seconds() > 0;
  line["slowest_rank"] = is_timed ? Json(report.slowest_rank()) : Json();
  line["slowest_rank_ms"] = is_timed ? Json(1e3 * report.slowest_seconds()) : Json();
  line["mfu"] = constants.ideal_seconds ? Json(*constants.ideal_seconds / record.seconds) : Json();
  if (report.skipped()) line["skip_cause"] = record.skip_cause;
  if (const std::optional<Spike> spike = report.spike())
    line["spike_deviations"] = spike->deviations;
  if (record.validation) add_validation(line, *record.validation);
  return line;
}

nlohmann::ordered_json metrics_at_start(const Validation& validation) {
  nlohmann::ordered_json line = {{"step", 0}, {"tokens", 0}, {"flops", 0.0}, {"epoch", 0.0}};
  add_validation(line, validation);
  return line;
}

EventFile::Scalars scalars_of(const nlohmann::ordered_json& metrics) {
  EventFile::Scalars scalars;
  const auto add = [&](const std::string& tag, const nlohmann::ordered_json& value) {
    if (value.is_boolean()) scalars.emplace_back(tag, value.get<bool>() ? 1 : 0);
    if (value.is_number() && std::isfinite(value.get<double>())) scalars.emplace_back(tag, value);
  };
  for (const auto& [name, value] : metrics.items()) {
    if (name != "step") add(name, value);
    if (!value.is_structured()) continue;
    for (const auto& [part, number] : value.items()) add(fmt::format("{}/{}", name, part), number);
  }
  return scalars;
}

LayerNorms::LayerNorms(const std::vector<Parameter>& parameters) {
  std::map<std::string, Index> numbers;
  for (const Parameter& parameter : parameters) {
    layers_.push_back(-1);
    if (parameter.frozen) continue;
    const auto [entry, is_new] = numbers.try_emplace(layer_of(parameter.name), std::ssize(tags_));
    if (is_new) tags_.push_back("layer_grad_norm/" + entry->first);
    layers_.back() = entry->second;
  }
}

void LayerNorms::append(const StepReport& report, EventFile::Scalars& scalars) const {
  std::vector<double> squares(tags_.size());
  const std::vector<double> norms = report.grad_norms();
  for (std::size_t id = 0; id < norms.size(); ++id) {
    if (layers_[id] >= 0) squares[layers_[id]] += norms[id] * norms[id];
  }
  for (std::size_t layer = 0; layer < tags_.size(); ++layer) {
    if (std::isfinite(squares[layer]))
      scalars.emplace_back(tags_[layer], std::sqrt(squares[layer]));
  }
}

}  // namespace lockstep
