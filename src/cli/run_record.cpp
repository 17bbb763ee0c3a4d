#include "cli/run_record.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "checkpoint/manifest.hpp"
#include "checkpoint/step_names.hpp"
#include "cli/data_place.hpp"
#include "cli/shared_options.hpp"
#include "core/hasher.hpp"
#include "io/input_file.hpp"
#include "io/json.hpp"
#include "kernels/step_decision.hpp"
#include "lockstep/version.hpp"
#include "optim/option_checks.hpp"
#include "train/checkpoint_model.hpp"
#include "train/inputs.hpp"
#include "train/run_folder.hpp"
#include "train/step_costs.hpp"

namespace lockstep {
namespace {

std::string option_named(std::string setting) {
  std::ranges::replace(setting, '_', '-');
  return "--" + setting;
}

Json model_of(const TrainPlan& plan) {
  Json model = Json::parse(plan.source.config_file().deciding_fields);
  model["first_weights"] = plan.source.fingerprint();
  if (const Lora& lora = plan.source.config().lora; lora.is_on()) {
    model["base_weights"] = plan.base.hash;
    model["lora_alpha"] = lora.alpha;
  }
  return model;
}

std::string fast_paths_in_use(const Runtime& runtime, DType dtype) {
  std::vector<std::string_view> names;
  for (const auto& [path, state] : runtime.model_ops().fast_paths(dtype)) {
    if (!state.starts_with("off")) names.push_back(name_of(path));
  }
  return fmt::format("[{}]", fmt::join(names, ", "));
}

/// By the names that a user knows them under, which are part of the checkpoint's format.
Json deciding_settings(const Runtime& runtime, const TrainPlan& plan) {
  const nlohmann::ordered_json all = settings_of(plan);
  Json settings = {
      {"--data", plan.data.fingerprint()},
      {"--device", runtime.ranks().front().device},
      {"--tf32", runtime.uses_tf32()},
      {"--nondeterministic-attention", !runtime.kernel_options().deterministic_attention},
      {"the set of fast paths", fast_paths_in_use(runtime, plan.settings.dtype)},
      {"the set of kernels", runtime.ranks().front().kernels},
      {"the release of Lockstep", LOCKSTEP_VERSION_STRING}};
  if (runtime.on_gpu()) settings["the GPU"] = gpu_model_of(runtime.ranks().front());
  std::set<std::string> idle{"data",         "val_data",       "data_format",   "model",
                             "recompute",    "max_skips",      "no_overlap",    "check_every",
                             "eval_every",   "eval_tokens",    "compare_every", "checkpoint_every",
                             "check_all",    "max_shard_size", "audit_every",   "tokenizer",
                             "lora_targets", "width",          "layers",        "heads",
                             "noise_scale",  "eval_on_start"};
  // On a GPU it takes GELU out of cuBLASLt's hands.
  if (!runtime.on_gpu()) idle.insert("recompute_light");
  const bool is_ordered = plan.settings.reduce == Reduction::ordered;
  if (!is_ordered) settings["the number of ranks"] = runtime.world().size();
  // Otherwise they decide which rank adds up which part of the norm, and NCCL's order of adding.
  if (is_ordered) idle.insert({"zero", "bucket_size"});
  for (const auto& [name, value] : all.items()) {
    if (!idle.contains(name)) settings[option_named(name)] = value;
  }
  return settings;
}

/// Calls tell(name, old value, new value) for each field that both have, and that differs.
template <class Tell>
void for_each_change(const Json& before, const Json& now, const Tell& tell) {
  const auto in_words = [](const Json& value) {
    return value.is_string() ? value.get<std::string>() : value.dump();
  };
  for (const auto& [name, value] : now.items()) {
    if (before.contains(name) && before[name] != value)
      tell(name, in_words(before[name]), in_words(value));
  }
}

/// The schedule follows --steps, so a run that is made longer goes back up it.
void note_jump_of_rate(const Json& saved, const TrainPlan& plan, std::uint64_t updates,
                       const Notify& notify) {
  const double peak = saved.at("--lr");
  Schedule schedule{.warmup = saved.at("--warmup"),
                    .steps = saved.at("--steps"),
                    .floor = peak > 0 ? saved.at("--min-lr").get<double>() / peak : 0};
  schedule.decay_steps = saved.at("--decay-steps");
  for (const auto& [spelling, kind] : kSchedules) {
    if (saved.at("--schedule") == spelling) schedule.kind = kind;
  }
  const double before = peak * rate_factor(schedule, updates);
  const double now = plan.settings.lr * rate_factor(plan.options.schedule, updates);
  if (std::abs(now - before) > 0.1 * before)
    notify(
        fmt::format("the learning rate jumps from {:.3g} to {:.3g}, since its schedule has changed",
                    before, now));
}

}  // namespace

nlohmann::ordered_json settings_of(const TrainPlan& plan) {
  const TrainSettings& settings = plan.settings;
  const Group muon = plan.options.groups.empty() ? Group{} : plan.options.groups.front();
  const Lora& lora = plan.source.config().lora;
  const auto or_null = [](const auto& value) { return value ? Json(*value) : Json(); };
  return {{"data", settings.data},
          {"data_weights", settings.data_weights},
          {"val_data", settings.val_data},
          {"packing", spelling_of(plan.data.training.packing(), kPackings)},
          {"data_format", spelling_of(settings.data_format, kRawFormats)},
          {"val_fraction", settings.val_data.empty() ? settings.val_fraction : 0},
          {"model", settings.model},
          {"width", plan.source.config().width},
          {"layers", plan.source.config().layers},
          {"heads", plan.source.config().heads},
          {"tokenizer", settings.tokenizer},
          {"lora_rank", lora.rank},
          {"lora_alpha", lora.is_on() ? Json(lora.alpha) : Json()},
          {"lora_targets", settings.tuning.lora_targets},
          {"lora_dropout", lora.is_on() ? Json(as_typed(lora.dropout)) : Json()},
          {"dropout", settings.tuning.has_dropout_of_config
                          ? Json("config")
                          : Json(settings.tuning.dropout.value_or(0))},
          {"steps", plan.steps()},
          {"seq_len", plan.seq_len()},
          {"global_batch", settings.global_batch},
          {"micro_batch", plan.micro_batch},
          {"recompute", settings.recompute},
          {"recompute_light", settings.recompute_light},
          {"seed", settings.seed},
          {"no_shuffle", settings.no_shuffle},
          {"optimizer", spelling_of(settings.optimizer, kOptimizers)},
          {"lr", settings.lr},
          {"min_lr", min_lr_of(settings)},
          {"warmup", plan.options.schedule.warmup},
          {"decay_steps", plan.options.schedule.decay_steps},
          {"schedule", spelling_of(settings.schedule, kSchedules)},
          {"beta1", settings.beta1},
          {"beta2", settings.beta2},
          {"eps", settings.eps},
          {"weight_decay", settings.weight_decay},
          {"clip", settings.clip},
          {"muon_lr", or_null(muon.lr)},
          {"muon_momentum", or_null(muon.momentum)},
          {"dtype", spelling_of(settings.dtype, kDTypes)},
          {"grad_dtype", spelling_of(settings.grad_dtype, kDTypes)},
          {"moment_dtype", spelling_of(settings.moment_dtype, kDTypes)},
          {"loss_scale", first_scale(plan.options.loss_scaling)},
          {"max_skips", settings.max_skips},
          {"skip_spikes", settings.skip_spikes},
          {"skip_steps", settings.skip_steps.text()},
          {"reduce", spelling_of(settings.reduce, kReductions)},
          {"zero", settings.zero},
          {"shard_ranks", settings.shard_ranks},
          {"bucket_size", plan.options.bucket_size.value_or(0)},
          {"no_overlap", settings.no_overlap},
          {"check_every", plan.options.check_every.value_or(0)},
          {"check_all", settings.check_all},
          {"audit_every", settings.audit_every ? Json(*settings.audit_every) : Json()},
          {"max_shard_size", settings.max_shard_size},
          {"noise_scale", settings.noise_scale},
          {"eval_on_start", settings.eval_on_start},
          {"eval_every", settings.eval_every},
          {"eval_tokens", settings.eval_tokens},
          {"compare_every", settings.compare_every},
          {"checkpoint_every", settings.checkpoint_every}};
}

std::vector<std::string> facts_of(const TrainPlan& plan) {
  const TrainSettings& settings = plan.settings;
  std::vector facts{"the config " + hash_of(plan.source.config_file().text),
                    fmt::format("--resume {}", settings.resume),
                    fmt::format("--resume-from {}", settings.resume_from),
                    fmt::format("--no-background-save {}", settings.no_background_save),
                    fmt::format("--keep-every {}", settings.keep_every.value_or(-1)),
                    fmt::format("--keep {}", settings.keep.value_or(-1)),
                    fmt::format("--stop-after {}", settings.stop_after.value_or(plan.steps()))};
  const nlohmann::ordered_json all = settings_of(plan);
  for (const auto& [name, value] : all.items()) {
    if (name == "data" || name == "val_data" || name == "model" || name == "tokenizer")
      continue;  // Paths may differ.
    facts.push_back(fmt::format("{} {}", option_named(name), value.dump()));
  }
  return facts;
}

std::string record_of(const std::filesystem::path& checkpoint) {
  require(is_there(checkpoint / checkpoint::kExtraFile),
          "{} is no checkpoint; those of a run are in its {}", checkpoint.string(),
          RunFolder::checkpoint_folder("").string());
  // It may list a shell's expansion of a glob.
  Json record = read_json_object(checkpoint / checkpoint::kExtraFile, {Index{1} << 30, 1 << 22});
  record.erase("files");
  return record.dump();
}

GivenOptions options_in(const std::string& record) {
  require(!record.empty(),
          "--data is required, unless a checkpoint is resumed; see `lockstep train --help`");
  try {
    return Json::parse(record).at("options");
  } catch (const Json::exception&) {
    reject(
        "--data is required, with the run's other options, since its checkpoint is of a release "
        "that did not save them");
  }
}

std::string newest_record_in(const std::string& run) {
  const std::filesystem::path folder = RunFolder::checkpoint_folder(run);
  if (!is_there(folder)) return {};
  std::vector<Index> steps = checkpoint::steps_in(folder);
  for (; !steps.empty(); steps.pop_back()) {
    try {
      return record_of(folder / checkpoint::name_for(steps.back()));
    } catch (const Error&) {
      continue;  // The resume itself will name the damage.
    }
  }
  return {};
}

void require_same_optimizer(const std::string& text, const TrainSettings& settings) {
  if (text.empty()) return;
  const Json record = Json::parse(text);
  const Json saved = record.value("settings", Json());
  const Json before = saved.contains("--optimizer") ? saved["--optimizer"] : Json("adamw");
  const std::string now = spelling_of(settings.optimizer, kOptimizers);
  if (!saved.is_object() || !before.is_string() || before == now) return;
  const std::string weights = settings.resume_from.empty()
                                  ? (RunFolder::checkpoint_folder(settings.out) /
                                     checkpoint::name_for(count_in(record, "step", settings.out)))
                                        .string()
                                  : settings.resume_from;
  reject(
      "--optimizer: {} was trained with {}, whose state {} cannot use. To start from its weights "
      "alone, give a new --out and --model {}",
      settings.resume_from.empty() ? settings.out : weights, before.get<std::string>(), now,
      for_shell(weights));
}

std::optional<Index> micro_batch_to_keep(const std::string& record, const TrainSettings& settings,
                                         const Runtime& runtime) {
  if (record.empty()) return std::nullopt;
  const Json saved = Json::parse(record).value("settings", Json());
  const Json now = {{"--device", runtime.ranks().front().device},
                    {"the number of ranks", runtime.world().size()},
                    {"--global-batch", settings.global_batch},
                    {"--reduce", spelling_of(settings.reduce, kReductions)},
                    {"--seq-len", choose_seq_len(settings.seq_len,
                                                 inspect_model(model_request(settings)).config())}};
  bool is_same_step = saved.contains("--micro-batch") && is_count(saved["--micro-batch"]);
  for_each_change(saved, now, [&](const auto&... /*change*/) { is_same_step = false; });
  if (!is_same_step) return std::nullopt;
  return std::clamp<Index>(saved["--micro-batch"], 1, std::max<Index>(1, settings.global_batch));
}

Progression progression_in(const std::string& record) {
  constexpr Index kMost = Index{1} << 62;
  if (record.empty()) return {};
  const Json json = Json::parse(record);
  const auto count = [](const Json& object, const char* name) {
    return object.contains(name) && is_count(object[name]) ? object[name].get<Index>() : 0;
  };
  const Index seq_len = count(json.value("settings", Json()), "--seq-len");
  const Index position = std::min(count(json, "data_position"), kMost / (seq_len + 1)) * seq_len;
  return {count(json, "step"),
          json.contains("consumed_tokens") ? count(json, "consumed_tokens") : position, position};
}

RunRecord::RunRecord(const Runtime& runtime, const TrainPlan& plan, const GivenOptions& options)
    : plan_(plan),
      setup_(to_text(Json{{"model", model_of(plan)},
                          {"options", options},
                          {"settings", deciding_settings(runtime, plan)}})),
      files_(runtime.world().is_root() ? files_for_record(plan.exported.of_both()) : "") {}

std::string RunRecord::text(const RunTotals& totals, const Retention& retention) const {
  Json record = Json::parse(setup_);
  record["version"] = 1;
  record["keep"] = retention.keep;
  record["keep_every"] = retention.keep_every;
  record["sound_checkpoint"] = retention.sound_checkpoint;
  record["step"] = totals.steps;
  record["data_position"] = totals.sequences;
  record["skipped_steps"] = totals.skipped_steps;
  record["reference_checks"] = totals.reference_checks;
  record["tokens"] = totals.spent.tokens;
  const Progression& earlier = plan_.settings.budget.spent;
  record["consumed_tokens"] =
      earlier.tokens + (totals.steps - earlier.steps) * plan_.tokens_per_step();
  record["flops"] = totals.spent.flops;
  record["seconds"] = totals.seconds;
  record["final_skips"] = totals.final_skips;
  if (totals.sources.size() > 1) record["sources"] = record_sources(plan_, totals.sources);
  return to_text(record, 1).insert(1, files_);
}

RunRecord::Past RunRecord::take_up(const Resumed& resumed, std::uint64_t updates,
                                   const Notify& notify) const {
  const Json now = Json::parse(setup_);
  const std::string source = fmt::format("the checkpoint of step {}", resumed.step);
  try {
    const Json record = Json::parse(resumed.extra);
    require(record.at("version") == 1, "--out: {} is of a later release", source);
    std::string others;
    Json model = {{"sliding_windows", Json::array()}};  // As the first release had it.
    model.update(record.at("model"));
    for_each_change(model, now["model"],
                    [&](const auto& name, const auto& before, const auto& value) {
                      others += fmt::format("; its {} is {}, not {}", name, before, value);
                    });
    require(others.empty(), "--model: {} is of another model{}", source, others);
    require(record.at("step") == resumed.step, "--out: {} holds step {}; give it its name back",
            source, record.at("step").dump());
    require(resumed.step <= plan_.steps(), "--steps {} ends before {}", plan_.steps(), source);
    if (!record.at("settings").contains("the set of fast paths")) {
      notify(
          fmt::format("{} is from kernels that round differently, so the result will not be that "
                      "of an unbroken run",
                      source));
    }
    Json settings = {{"--moment-dtype", "fp32"},
                     {"--dropout", 0.0},
                     {"--decay-steps", 0},
                     {"--packing", "stream"},
                     {"--data-weights", Json::array()},
                     {"--skip-spikes", 0.0},
                     {"--skip-steps", ""}};  // As the first release had it.
    settings.update(record.at("settings"));
    for_each_change(
        settings, now["settings"], [&](const auto& name, const auto& before, const auto& value) {
          notify(fmt::format(
              "{} was {}, and is now {}, so the result will not be that of an unbroken run", name,
              before, value));
        });

    note_jump_of_rate(settings, plan_, updates, notify);

    const DataPlace place = place_in_data(record, plan_, source, notify);
    const Index tokens = record.contains("tokens") ? count_in(record, "tokens", source)
                                                   : place.sequences * plan_.seq_len();
    const double usual_flops = static_cast<double>(tokens) *
                               flops_per_token(plan_.source.config(), plan_.seq_len()).total();
    const RunTotals totals{
        .steps = resumed.step,
        .sequences = place.sequences,
        .skipped_steps = count_in(record, "skipped_steps", source),
        .reference_checks = count_in(record, "reference_checks", source),
        .seconds = record.at("seconds"),
        .final_skips = record.contains("final_skips") ? count_in(record, "final_skips", source) : 0,
        .sources = place.sources,
        .spent = {tokens, record.value("flops", usual_flops)}};
    return {totals,
            {count_in(record, "keep", source),
             record.contains("keep_every") ? count_in(record, "keep_every", source) : 0,
             record.value("sound_checkpoint", checkpoint::name_for(resumed.step))}};
  } catch (const Json::exception&) {
    reject("--out: {} was not written by lockstep train", source);
  }
}

}  // namespace lockstep
