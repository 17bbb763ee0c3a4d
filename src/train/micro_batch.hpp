#pragma once

#include <optional>

#include "kernels/backend.hpp"
#include "model/model_config.hpp"
#include "train/train_settings.hpp"

namespace lockstep {

/// What the kernels of a micro-batch of so many sequences take for themselves.
double workspace_bytes(const ModelConfig& config, DType dtype, Index sequences, Index seq_len,
                       const WorkSizes& sizes);

/// The micro-batches that some settings allow, on some kind of device.
struct MicroBatches {
  const TrainSettings& settings;
  const ModelConfig& config;
  const WorkSizes& sizes;
  Index seq_len;

  double activation_bytes(Index sequences) const;
  /// With the workspaces.
  double bytes(Index sequences) const;

  /// The one that was asked for. By default, the fewest for each rank that keep to the device's
  /// size and to the bytes of `room`, and those as even as can be.
  Index choose(int ranks, std::optional<double> room) const;
};

}  // namespace lockstep
