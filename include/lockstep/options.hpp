#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/adamw.hpp"

namespace lockstep {

/// Settings for the parameters that name it. What it leaves empty follows Options::adamw.
struct Group {
  std::string name{};
  std::optional<double> lr{};
  std::optional<double> beta1{};
  std::optional<double> beta2{};
  std::optional<double> eps{};
  std::optional<double> weight_decay{};
  std::optional<bool> amsgrad{};
  std::optional<bool> maximize{};
  std::optional<EpsilonForm> eps_form{};

  /// By default AdamW.
  std::optional<Rule> rule{};
  // For Muon. By default 0.95, on, and match_rms_adamw.
  std::optional<double> momentum{};
  std::optional<bool> nesterov{};
  std::optional<MuonScaling> muon_scaling{};
};

enum class Reduction : std::uint8_t {
  /// Each rank gets the sum of its own shard.
  scatter,
  /// After a step, every gradient holds the sum over the ranks, neither averaged nor unscaled.
  allreduce,
  /// Each micro-batch is added on its own and in order, which gives the same bits on any number of
  /// ranks. It needs Options::micro_batches.
  ordered,
};

/// Of a ShardedAdamW. They must be the same on all ranks.
struct Options {
  AdamW adamw{};
  /// The largest global L2 norm, or 0 for no clipping.
  double max_norm = 0;
  Schedule schedule{};
  LossScaling loss_scaling{};
  std::vector<Group> groups{};

  /// For steps with a count: what backward has divided its summed loss by, which keeps 16-bit
  /// gradients in range at any batch size.
  double nominal_count = 1;
  /// For counts that only the device knows: how many ShardedAdamW::tally() has, over all ranks.
  Index tallies = 0;

  Reduction reduction = Reduction::scatter;
  /// Only for Reduction::ordered, and for `zero` 2 and 3, where the default is one for each rank:
  /// how many a step has, over all ranks. Number j is for rank j mod World::size(). Without a
  /// count, a step uses their mean.
  Index micro_batches = 0;
  /// ZeRO-1. Otherwise every rank holds and updates all of the state.
  bool sharded = true;
  /// Elements reduced at a time: by default 2^20, and on a GPU 2^24; more above 16 ranks.
  std::optional<Index> bucket_size{};
  /// Whether finish_gradient() may start a reduction.
  bool overlap = true;
  /// step() returns before the weights are all-gathered, and weight() must be called before each
  /// use.
  bool defer_gather = false;

  /// Rank 0 checks the first applied step, and every so many, against an fp64 reference; with 0,
  /// none. By default 500, and on a GPU 10,000.
  std::optional<Index> check_every{};
  /// Steps between comparisons of the ranks' copies of the weights; with 0, only before a save.
  Index compare_every = 500;
  /// Where all ranks are CPU ranks of one host, they share one copy of the Flat weights, and need
  /// not all-gather them. What one rank writes there all see, so only rank 0 may, and only while no
  /// other uses them.
  bool share_weights = false;

  /// The ZeRO stage, by default 1 or, without `sharded`, 0. Stage 2 also shards Flat gradients, and
  /// stage 3 Flat weights, as FSDP does. Whole ones then exist only for a few Parameter::unit.
  std::optional<int> zero{};
  /// How many units those are, beside any that hold a tied weight.
  int pooled_units = 2;
  /// Shards within groups of so many neighbouring ranks, and replicates across them; 0 for all.
  int shard_ranks = 0;
  /// About the most that a reference check sends to rank 0. A model that needs more is checked on a
  /// sample, which rotates. With 0, all of any model is checked.
  Index check_bytes = Index{128} << 20;

  /// Of m, v and Muon's momentum: fp32 or bf16, which is rounded stochastically.
  DType moment_dtype = DType::fp32;
  /// Of that rounding.
  std::uint64_t seed = 0;

  /// Skips a step whose gradient norm is more than so many standard deviations above the mean of
  /// the last 128, once there are 64. With 0, none is skipped; 6 is usual.
  double skip_spikes = 0;
  /// Without a count, a step adds up each rank's `micro_batches`, as gradient accumulation does,
  /// and takes the mean over the ranks.
  bool sum_micro_batches = false;
  /// Has reports give the gradient noise scale. It costs one more read of each rank's gradients.
  bool noise_scale = false;
};

/// Of one step, on one rank.
struct StepOptions {
  /// Says that this rank's gradients are sums over so many examples. The step then uses the sum
  /// over all ranks divided by the total count, and not the mean over ranks.
  std::optional<Index> count{};
  /// What the gradients carry in place of the loss scale, which then stays as it is.
  std::optional<double> gradient_scale{};
  /// From any rank, makes all skip the step.
  bool skip = false;
  /// Changes nothing, but shows in every rank's report: a way to agree on when to save and stop.
  bool stop = false;
  /// Changes nothing either: how long this rank worked. The reports name the rank that took
  /// longest.
  double busy_seconds = 0;
  /// In place of Options::max_norm, for this step. It must be the same on all ranks.
  std::optional<double> max_norm{};
};

/// The state of a parameter. The master of one that has no separate copy is its value.
enum class Quantity : std::uint8_t { master, m, v, v_max, momentum };

}  // namespace lockstep
