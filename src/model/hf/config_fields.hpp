#pragma once

#include <string>
#include <utility>
#include <vector>

#include "io/json.hpp"
#include "model/model_config.hpp"

namespace lockstep {

/// An object of a config.json, read with checks. Each fault names the file and the field.
class ConfigFields {
 public:
  /// Far above any real model, and low enough that no product of two overflows.
  static constexpr Index kLargestExtent = Index{1} << 24;
  static constexpr Index kMostLayers = Index{1} << 12;

  /// `place` starts each message.
  ConfigFields(const Json& json, std::string place) : json_(json), place_(std::move(place)) {}

  const Json& json() const { return json_; }
  const std::string& place() const { return place_; }
  /// And is not null.
  bool has(const char* name) const { return json_.contains(name) && !json_[name].is_null(); }

  // Each gives `fallback` for a field that is absent, which must pass the same check.
  Index whole(const char* name, const Json& fallback, Index least, Index most) const;
  Index extent(const char* name, const Json& fallback) const {
    return whole(name, fallback, 1, kLargestExtent);
  }
  double number(const char* name, const Json& fallback, double least) const;
  bool flag(const char* name, bool fallback) const;
  /// Or absent.
  void require_one_of(const char* name, const std::vector<Json>& supported) const;

 private:
  const Json& json_;
  std::string place_;
};

/// What a family makes of its config.
struct FamilyReading {
  ModelConfig config;
  bool asks_for_dropout = false;
  /// All that bears on the result, by its names in the file. Checkpoints hold this.
  Json deciding;
  /// What an export must say, beyond what the file did.
  Json for_export;
};

FamilyReading read_gpt2(const ConfigFields& fields);
/// Qwen2 too.
FamilyReading read_llama(const ConfigFields& fields);

}  // namespace lockstep
