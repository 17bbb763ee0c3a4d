#include "cli/tuning_options.hpp"

namespace lockstep {

void TuningOptions::add_to(CommandLine& options) {
  options.section("Fine-tuning");
  options.add("--lora-rank", tuning_.lora_rank,
              "Freeze the model, and train LoRA adapters of this rank");
  options.add("--lora-alpha", tuning_.lora_alpha,
              "They are scaled by this over the rank (default: the rank)");
  options.add_words("--lora-targets", targets_, {},
                    "As peft names them, such as q_proj,v_proj (default: all in the blocks)");
  options.add("--dropout", dropout_, "A rate, or config for the model's own (default: 0)");
  options.add("--lora-dropout", tuning_.lora_dropout,
              "On the adapters' input (default: --dropout)");
}

Tuning TuningOptions::parsed() const {
  Tuning tuning = tuning_;
  if (targets_ != std::vector<std::string>{"all-linear"})
    tuning.lora_targets = {targets_.begin(), targets_.end()};
  tuning.has_dropout_of_config = dropout_ == "config";
  if (dropout_.empty() || tuning.has_dropout_of_config) return tuning;
  tuning.dropout = parse_real("--dropout, unless it is config,", dropout_);
  return tuning;
}

}  // namespace lockstep
