#pragma once

#include <optional>

#include "optim/layout/param_layout.hpp"
#include "train/train_plan.hpp"

namespace lockstep {

/// What one rank can do while all others do the same. Rates are per second.
struct Machine {
  bool is_gpu = false;
  /// Of large matmuls, in the run's dtype.
  double flops = 0;
  /// Bytes read plus bytes written.
  double memory_rate = 0;
  /// Bytes sent in a reduce-scatter, within a host and between hosts.
  double link_rate = 0;
  double network_rate = 0;
  /// Of a tiny collective between two ranks.
  double latency = 0;
  Index ranks_per_host = 8;
  /// What a rank takes before it has a model.
  double idle_bytes = 0;
  /// What is free on a GPU, which the default micro-batch follows.
  double gpu_bytes = 0;
  /// Whether each rank has a network port of its own, and `network_rate` is that of all of a
  /// host's.
  bool has_port_per_rank = false;
};

struct Prediction {
  int ranks;
  Index global_batch;
  Index micro_batch;
  Index tokens;
  double state_bytes;
  double activation_bytes;
  /// At the peak: resident on the CPU, and of the device on a GPU.
  double memory_bytes;
  double bytes_sent;
  int zero;
  Index shard_ranks;
  Recompute recompute;
  /// Those that have no micro-batch.
  Index idle_ranks;
  /// If the device's memory is known.
  std::optional<bool> fits;

  struct Seconds {
    double compute;
    /// The part that is not hidden.
    double communication;
    double update;

    double total() const { return compute + communication + update; }
  };
  /// If the machine has the figures for it.
  std::optional<Seconds> seconds{};
};

/// As the trainer would have it, though there is no device.
ParamLayout layout_of(const TrainSettings& settings, const ModelSource& source, int ranks,
                      const Options& options, const WorkSizes& sizes);

Prediction predict(const TrainSettings& settings, const ModelSource& source, int ranks,
                   const Machine& machine);

/// What predict_best() may choose.
struct OpenChoices {
  bool sharding = false;
  bool recomputation = false;
};

/// The fastest of those that fit; or if none does, the smallest.
Prediction predict_best(const TrainSettings& settings, const ModelSource& source, int ranks,
                        const Machine& machine, OpenChoices open);

}  // namespace lockstep
