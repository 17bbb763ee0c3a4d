#pragma once

#include <optional>
#include <string>
#include <vector>

#include "io/token_layout.hpp"
#include "lockstep/options.hpp"
#include "model/hf/resize.hpp"
#include "model/layers/layer.hpp"
#include "train/budget.hpp"
#include "train/data/epoch_layout.hpp"
#include "train/step_set.hpp"

namespace lockstep {

/// What a user asks of a run. The defaults are nanoGPT's recipe for a CPU; docs/command-line.md
/// says what each setting means, and what fills those left empty.
struct TrainSettings {
  std::vector<std::string> data;
  std::vector<double> data_weights;
  std::vector<std::string> val_data;
  RawFormat data_format = RawFormat::automatic;
  Packing packing = Packing::automatic;
  double val_fraction = 0.1;
  std::string model = "nano";
  ModelSize size;
  std::string base;
  std::string tokenizer;
  Tuning tuning;
  std::string out;

  Budget budget;
  std::optional<Index> seq_len;
  Index global_batch = 12;
  std::optional<Index> micro_batch;
  bool recompute = false;
  bool recompute_light = false;
  Index seed = 0;
  bool no_shuffle = false;

  Rule optimizer = Rule::adamw;
  double lr = 1e-3;
  std::optional<double> min_lr;
  ScheduleKind schedule = ScheduleKind::cosine;
  double beta1 = 0.9;
  double beta2 = 0.99;
  double eps = 1e-8;
  double weight_decay = 0.1;
  double clip = 1;
  std::optional<double> muon_lr;
  std::optional<double> muon_momentum;

  DType dtype = DType::fp32;
  DType grad_dtype = DType::fp32;
  DType moment_dtype = DType::fp32;
  std::optional<double> loss_scale;
  Index max_skips = 50;
  double skip_spikes = 0;
  StepSet skip_steps;

  Reduction reduce = Reduction::scatter;
  int zero = 1;
  Index shard_ranks = 0;
  std::optional<Index> bucket_size;
  bool no_overlap = false;

  std::optional<Index> check_every;
  bool check_all = false;
  Index compare_every = Options().compare_every;
  std::optional<Index> audit_every;
  bool eval_on_start = false;
  Index eval_every = 500;
  Index eval_tokens = Index{10} << 20;

  Index checkpoint_every = 500;
  std::optional<Index> keep;
  std::optional<Index> keep_every;
  bool no_background_save = false;
  bool resume = false;
  std::string resume_from;
  Index max_shard_size = 5'000'000'000;
  std::optional<Index> stop_after;
  std::optional<double> time_limit;

  std::optional<double> peak_tflops;
  bool noise_scale = false;
  bool tensorboard = false;
  std::optional<Index> log_every;
};

inline Recompute recompute_of(const TrainSettings& settings) {
  if (settings.recompute) return Recompute::blocks;
  return settings.recompute_light ? Recompute::light : Recompute::nothing;
}

inline double min_lr_of(const TrainSettings& settings) {
  return settings.min_lr.value_or(settings.lr / 10);
}

}  // namespace lockstep
