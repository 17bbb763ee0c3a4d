#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "io/weight_files.hpp"
#include "model/hf/companions.hpp"
#include "model/param_list.hpp"

// LoRA adapters, as `peft` stores them.

namespace lockstep {

inline constexpr const char* kAdapterConfig = "adapter_config.json";
inline constexpr const char* kAdapterWeights = "adapter_model.safetensors";
/// Lockstep's own, which `peft` passes over.
inline constexpr const char* kBaseHashFile = "base_weights.hash";

/// The model that an adapter was trained on.
struct BaseModel {
  /// As --model takes it.
  std::string name;
  /// Of all its weights, or empty if that is not known.
  std::string hash{};
};

struct AdapterSettings {
  /// It has no targets: those follow from the tensors.
  Lora lora;
  BaseModel base;
};

/// 0.1, and not 0.10000000149.
double as_typed(float rate);

/// Refuses, by name, any field that calls for more than plain LoRA.
AdapterSettings parse_adapter_config(std::string_view text, const std::filesystem::path& source);

/// All of an adapter's files but its weights.
SmallFiles describe_adapter(const Lora& lora, const std::vector<LinearModule>& linears,
                            const BaseModel& base);

struct Adapter : AdapterSettings {
  /// `files` are those of describe_adapter(), and lie in `place`.
  Adapter(const SmallFiles& files, const std::filesystem::path& place, WeightFiles tensors);
  static Adapter in_folder(const std::filesystem::path& folder);

  /// Adds its change, if it has one for that layer, to the weight's elements from `first` on.
  void merge_into(const LinearModule& linear, Index first, std::span<float> values) const;

  WeightFiles weights;
};

}  // namespace lockstep
