#pragma once

#include <filesystem>
#include <optional>
#include <string>

// The folder in which Hugging Face's tools keep what they have downloaded. Nothing is fetched here.

namespace lockstep {

/// By the variables that those tools go by.
std::filesystem::path hub_cache();

struct HubModel {
  /// From "owner/name" or "name", perhaps with "@revision"; or nothing, if it cannot be such a
  /// name.
  static std::optional<HubModel> named(const std::string& text);

  /// Empty if the cache has none.
  std::filesystem::path snapshot() const;
  std::string download_command() const;

  std::string name;
  std::string revision;
};

/// The folder of that name, or else the snapshot of that model in the cache, or else nothing.
std::filesystem::path folder_or_snapshot(const std::string& name);

}  // namespace lockstep
