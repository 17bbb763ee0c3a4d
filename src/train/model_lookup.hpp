#pragma once

#include <string>

#include "comm/host_group.hpp"
#include "model/hf/model_source.hpp"
#include "model/hf/resize.hpp"

// Opens what --model names: all that open_model_files() takes, a checkpoint of `train`, or an
// adapter with its base. Each fault is an InputError that names the option.

namespace lockstep {

struct ModelRequest {
  std::string name;
  Tuning tuning{};
  /// For a model that has none.
  std::string tokenizer{};
  /// Where an adapter's base is now, if not where it says.
  std::string base{};
  ModelSize size{};
};

/// For its shapes: no weight is read, and so no checksum compared.
ModelSource inspect_model(const ModelRequest& request);

struct VerifiedModel {
  ModelSource source;
  /// Of its weights, less any adapter. The hash is known only where there is LoRA.
  BaseModel base;
};

/// Collective. Between them the ranks verify a checkpoint's weights, and hash an adapter's base.
VerifiedModel open_model(const HostGroup& world, const ModelRequest& request);
/// The same, but only for a model with weights.
VerifiedModel open_trained_model(const HostGroup& world, const ModelRequest& request);

}  // namespace lockstep
