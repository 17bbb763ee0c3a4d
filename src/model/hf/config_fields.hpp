#pragma once

#include <string>
#include <utility>
#include <vector>

#include "core/index.hpp"
#include "io/json.hpp"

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
  /// From 0 to 1.
  float rate(const char* name, double fallback) const;
  bool flag(const char* name, bool fallback) const;
  /// Or absent.
  void require_one_of(const char* name, const std::vector<Json>& supported) const;

 private:
  const Json& json_;
  std::string place_;
};

}  // namespace lockstep
