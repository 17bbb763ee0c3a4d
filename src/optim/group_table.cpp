#include "optim/group_table.hpp"

#include <algorithm>
#include <bit>
#include <type_traits>
#include <utility>

#include "core/error.hpp"
#include "core/random.hpp"
#include "optim/option_checks.hpp"

namespace lockstep {
namespace {

/// Copies each field that `changes` gives, to a Group, a GroupSettings or an AdamW.
template <class Settings>
void overwrite(Settings& settings, const Group& changes) {
  const auto take = [](auto& field, const auto& change) {
    if (change) field = *change;  // NOLINT(bugprone-optional-value-conversion): for a Group only
  };
  take(settings.lr, changes.lr);
  take(settings.beta1, changes.beta1);
  take(settings.beta2, changes.beta2);
  take(settings.eps, changes.eps);
  take(settings.weight_decay, changes.weight_decay);
  take(settings.amsgrad, changes.amsgrad);
  take(settings.maximize, changes.maximize);
  take(settings.eps_form, changes.eps_form);
  if constexpr (!std::is_same_v<Settings, AdamW>) {
    take(settings.rule, changes.rule);
    take(settings.momentum, changes.momentum);
    take(settings.nesterov, changes.nesterov);
    take(settings.muon_scaling, changes.muon_scaling);
  }
}

/// In fp32, since two hosts' libraries may compute one rate a last place apart.
template <class... Values>
Random mix(Random hash, Values... values) {
  ((hash = hash.fork(std::bit_cast<std::int32_t>(static_cast<float>(values) + 0.0F))), ...);
  return hash;
}

double whole_number_from(const Random& hash) { return static_cast<double>(hash.bits(0) >> 12); }

double fingerprint_of(const std::vector<GroupSettings>& settings) {
  Random hash(0);
  for (const GroupSettings& s : settings)
    hash = mix(hash, s.lr, 1 - s.beta1, 1 - s.beta2, s.eps, s.weight_decay, s.maximize, s.eps_form,
               1 - s.momentum, s.nesterov, s.muon_scaling);
  return whole_number_from(hash);
}

}  // namespace

double fingerprint_of(const StepOptions& step) {
  return whole_number_from(mix(Random(0), step.count.has_value(), step.gradient_scale.value_or(0),
                               step.max_norm.value_or(-1)));
}

GroupSettings resolve(const Group& group, const AdamW& defaults) {
  GroupSettings settings{defaults};
  overwrite(settings, group);
  return settings;
}

std::vector<GroupSettings> resolve_groups(const Options& options) {
  std::vector<GroupSettings> settings{resolve({}, options.adamw)};
  for (const Group& group : options.groups) settings.push_back(resolve(group, options.adamw));
  return settings;
}

std::optional<std::int32_t> find_group(const Options& options, std::string_view name) {
  if (name.empty()) return 0;
  const auto group = std::ranges::find(options.groups, name, &Group::name);
  if (group == options.groups.end()) return std::nullopt;
  return static_cast<std::int32_t>(group - options.groups.begin() + 1);
}

GroupTable::GroupTable(const StepContext& context, const Options& options)
    : context_(context),
      options_(options),
      settings_(resolve_groups(options)),
      table_(context.device, context.stream, settings_),
      fingerprint_(context.device, context.stream, {fingerprint_of(settings_)}) {}

void GroupTable::set(const Group& changes) {
  const std::optional<std::int32_t> number = find_group(options_, changes.name);
  if (!number) reject<OptionError>("`groups` has none named {}", changes.name);
  require<OptionError>(changes.rule.value_or(settings_[*number].rule) == settings_[*number].rule,
                       "`rule` cannot change once the optimizer has been made");
  require<OptionError>(*number > 0 || !has_muon_settings(changes),
                       "Muon's settings need the name of a group");
  Options changed = options_;
  *number == 0 ? overwrite(changed.adamw, changes)
               : overwrite(changed.groups[*number - 1], changes);
  validate(changed);
  const std::vector<GroupSettings> settings = resolve_groups(changed);
  require<OptionError>(
      std::ranges::equal(settings, settings_, {}, &GroupSettings::amsgrad, &GroupSettings::amsgrad),
      "`amsgrad` cannot change once the optimizer has been made");

  options_ = std::move(changed);
  for (std::size_t group = 0; group < settings.size(); ++group) {
    if (std::exchange(settings_[group], settings[group]) == settings[group]) continue;
    context_.ops.store({settings[group], table_.data() + group}, context_.stream);
  }
  context_.ops.store({fingerprint_of(settings_), fingerprint_.data()}, context_.stream);
}

}  // namespace lockstep
