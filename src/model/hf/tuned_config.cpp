#include "model/hf/tuned_config.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cfloat>

#include "core/error.hpp"
#include "model/families/registry.hpp"

namespace lockstep {
namespace {

float checked_rate(const char* option, double rate) {
  require<OptionError>(rate >= 0 && static_cast<float>(std::min(rate, 1.0)) < 1,
                       "{} must be at least 0 and below 1, not {}", option, rate);
  return static_cast<float>(rate);
}

DropoutRates dropout_of(const ConfigFile& file, const Tuning& tuning) {
  if (tuning.has_dropout_of_config) {
    const auto [embedding, attention, residual] = file.dropout;
    checked_rate("--dropout config: each rate", std::max({embedding, attention, residual}));
    return file.dropout;
  }
  const float rate = checked_rate("--dropout", tuning.dropout.value_or(0));
  return {rate, rate, rate};
}

void require_agreement(const Adapter& adapter, const Lora& lora, const ModelConfig& config) {
  const auto require_same = [&](bool is_same, const char* option, const auto& stored) {
    require<OptionError>(is_same,
                         "{}: {} has {}. To go on training it, give the same; for a new adapter on "
                         "top of it, give the merged model as --model",
                         option, adapter.weights.path().string(), stored);
  };
  require_same(lora.rank == adapter.lora.rank, "--lora-rank", adapter.lora.rank);
  require_same(lora.scale() == adapter.lora.scale(), "--lora-alpha", adapter.lora.alpha);
  if (lora.targets == adapter.lora.targets) return;
  const LanguageModel model = build_model(config);
  std::set<std::string> selected;
  for (const LinearModule& linear : model.params.linears()) {
    if (lora.selects(linear.name)) selected.insert(linear.name);
  }
  require_same(selected == adapter.lora.targets, "--lora-targets", "other targets");
}

Lora lora_of(const ModelFiles& files, const Tuning& tuning) {
  constexpr Index kLargestRank = 4096;
  require<OptionError>(tuning.lora_rank >= 0 && tuning.lora_rank <= kLargestRank,
                       "--lora-rank must be from 0 to {}, not {}", kLargestRank, tuning.lora_rank);
  if (tuning.lora_rank == 0) {
    require<OptionError>(!tuning.lora_alpha && !tuning.lora_dropout && tuning.lora_targets.empty(),
                         "--lora-alpha, --lora-targets and --lora-dropout need --lora-rank");
    return {};
  }
  Lora lora =
      files.adapter ? files.adapter->lora : Lora{.alpha = static_cast<double>(tuning.lora_rank)};
  lora.rank = tuning.lora_rank;
  lora.alpha = tuning.lora_alpha.value_or(lora.alpha);
  require<OptionError>(lora.alpha >= FLT_MIN && lora.alpha <= FLT_MAX,
                       "--lora-alpha must be positive and finite, not {}", lora.alpha);
  if (!tuning.lora_targets.empty()) lora.targets = tuning.lora_targets;
  const double usual = tuning.has_dropout_of_config ? lora.dropout : tuning.dropout.value_or(0);
  lora.dropout = checked_rate("--lora-dropout", tuning.lora_dropout.value_or(usual));
  if (files.adapter) require_agreement(*files.adapter, lora, files.config.config);
  return lora;
}

}  // namespace

ModelConfig tuned_config(const ModelFiles& files, const Tuning& tuning) {
  ModelConfig config = files.config.config;
  config.dropout = dropout_of(files.config, tuning);
  config.lora = lora_of(files, tuning);
  return config;
}

void require_targets_exist(const std::set<std::string>& targets,
                           const std::vector<LinearModule>& linears) {
  if (targets.empty()) return;
  std::set<std::string> selecting;
  std::set<std::string> endings;
  for (const LinearModule& linear : linears) {
    selecting.merge(targets_selecting(linear.name));
    endings.insert(linear.name.substr(linear.name.rfind('.') + 1));
  }
  for (const std::string& target : targets) {
    require<OptionError>(selecting.contains(target),
                         "--lora-targets: '{}' matches no linear layer in the blocks. They are {}; "
                         "a longer name, such as {}, selects fewer",
                         target, fmt::join(endings, ", "), linears.front().name);
  }
}

}  // namespace lockstep
