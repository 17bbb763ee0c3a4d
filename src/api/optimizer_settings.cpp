#include "api/optimizer_settings.hpp"

#include <array>
#include <utility>

#include "core/error.hpp"
#include "optim/group_table.hpp"
#include "optim/option_checks.hpp"

namespace lockstep {
namespace {

class Statements {
 public:
  template <class Value>
  void add(std::string_view option, const Value& value, std::string_view scope = {}) {
    all.emplace_back(fmt::format("`{}`{}", option, scope), fmt::format("{}", value));
  }

  std::vector<std::pair<std::string, std::string>> all;
};

template <class Enum, class... Names>
const char* named(Enum value, Names... names) {
  return std::array<const char*, sizeof...(names)>{names...}[static_cast<int>(value)];
}

Statements deciding_options(const Options& options) {
  Statements list;
  list.add("max_norm", options.max_norm);
  list.add("schedule.kind", named(options.schedule.kind, "constant", "cosine", "linear", "wsd"));
  list.add("schedule.warmup", options.schedule.warmup);
  list.add("schedule.steps", options.schedule.steps);
  list.add("schedule.floor", options.schedule.floor);
  list.add("schedule.decay_steps", options.schedule.decay_steps);
  list.add("loss_scaling.dynamic", options.loss_scaling.dynamic);
  list.add("loss_scaling.initial", first_scale(options.loss_scaling));
  list.add("loss_scaling.growth_interval", options.loss_scaling.growth_interval);
  list.add("loss_scaling.floor", options.loss_scaling.floor);
  list.add("loss_scaling.ceiling", options.loss_scaling.ceiling);
  list.add("nominal_count", options.nominal_count);
  list.add("reduction", named(options.reduction, "scatter", "allreduce", "ordered"));
  list.add("micro_batches", options.micro_batches);
  list.add("sum_micro_batches", options.sum_micro_batches);
  list.add("skip_spikes", options.skip_spikes);
  list.add("moment_dtype", name_of(options.moment_dtype));
  if (options.moment_dtype != DType::fp32) list.add("seed", options.seed);
  return list;
}

void add_group(Statements& list, const GroupSettings& settings, const std::string& name) {
  const std::string scope = name.empty() ? "" : " of group " + name;
  list.add("lr", settings.lr, scope);
  list.add("beta1", settings.beta1, scope);
  list.add("beta2", settings.beta2, scope);
  list.add("eps", settings.eps, scope);
  list.add("weight_decay", settings.weight_decay, scope);
  list.add("amsgrad", settings.amsgrad, scope);
  list.add("maximize", settings.maximize, scope);
  list.add("eps_form", named(settings.eps_form, "corrected", "folded"), scope);
  list.add("rule", named(settings.rule, "adamw", "muon"), scope);
  if (settings.rule != Rule::muon) return;
  list.add("momentum", settings.momentum, scope);
  list.add("nesterov", settings.nesterov, scope);
  list.add("muon_scaling", named(settings.muon_scaling, "match_rms_adamw", "original"), scope);
}

void add_groups(Statements& list, const Options& options) {
  add_group(list, resolve({}, options.adamw), "");
  for (const Group& group : options.groups)
    add_group(list, resolve(group, options.adamw), group.name);
}

std::string describe(const TensorPlan& tensor) {
  const Format& format = tensor.format;
  const auto array = [](DType dtype, Owner owner) {
    return fmt::format("{}{}", owner == Owner::optimizer ? "Flat " : "", name_of(dtype));
  };
  const std::string value =
      fmt::format("{} {}{} in {}", tensor.name, format_shape(tensor.shape),
                  tensor.padding > 0 ? fmt::format(" + {}", tensor.padding) : "",
                  array(format.weight_dtype, format.weights));
  if (format.frozen()) return value + (tensor.saved ? " (frozen)" : " (frozen, not saved)");
  return fmt::format("{} ({}{} gradient, group {}, {}decay, {}master, {} use(s))", value,
                     format.gradients == Owner::caller_per_step ? "Lent " : "",
                     array(format.gradient_dtype, format.gradients), tensor.options.group,
                     tensor.options.decays ? "" : "no ", format.master ? "" : "no ", tensor.uses);
}

}  // namespace

std::vector<std::string> facts_of(const ParamLayout& layout, const Options& options) {
  const auto or_default = [](std::optional<Index> value) {
    return value ? std::to_string(*value) : "the default";
  };
  Statements list = deciding_options(options);
  list.add("noise_scale", options.noise_scale);
  list.add("tallies", options.tallies);
  list.add("sharded", options.sharded);
  list.add("zero", zero_stage(options));
  list.add("pooled_units", options.pooled_units);
  list.add("shard_ranks", options.shard_ranks);
  list.add("check_bytes", options.check_bytes);
  list.add("bucket_size", or_default(options.bucket_size));
  list.add("overlap", options.overlap);
  list.add("defer_gather", options.defer_gather);
  list.add("share_weights", options.share_weights);
  list.add("check_every", or_default(options.check_every));
  list.add("compare_every", options.compare_every);
  add_groups(list, options);

  std::vector<std::string> facts{fmt::format("{} `groups`", options.groups.size())};
  for (const auto& [name, value] : list.all) facts.push_back(fmt::format("{} = {}", name, value));
  for (const TensorPlan& tensor : layout.tensors())
    facts.push_back("the parameter " + describe(tensor) +
                    (tensor.unit ? fmt::format(" in unit {}", *tensor.unit) : ""));
  return facts;
}

checkpoint::Settings settings_of(const ParamLayout& layout, const Options& options) {
  Statements list = deciding_options(options);
  add_groups(list, options);
  if (options.reduction != Reduction::ordered)
    list.all.emplace_back("the number of ranks", std::to_string(layout.ranks()));
  for (const auto& [name, shape, format, asked, uses, weights, gradients, padding, unit, saved] :
       layout.tensors()) {
    if (!saved) continue;
    const std::string scope = " of " + name;
    list.add(
        "value",
        fmt::format("{}{}", name_of(format.weight_dtype), format.master ? " with a master" : ""),
        scope);
    if (format.frozen()) continue;
    list.add("grad", name_of(format.gradient_dtype), scope);
    list.add("decay", asked.decays, scope);
    list.add("group", asked.group > 0 ? options.groups[asked.group - 1].name : "none", scope);
  }
  return {list.all.begin(), list.all.end()};
}

}  // namespace lockstep
