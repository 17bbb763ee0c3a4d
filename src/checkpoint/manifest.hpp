#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "kernels/step_types.hpp"
#include "lockstep/tensor.hpp"

// docs/checkpoints.md defines the format. Every later release must read it.

namespace lockstep::checkpoint {

inline constexpr int kFormatVersion = 1;
inline constexpr const char* kManifestFile = "manifest.json";
inline constexpr const char* kExtraFile = "extra";
/// The manifest has the same limit.
inline constexpr std::size_t kLongestExtra = std::size_t{1} << 30;

/// What a checkpoint was trained with, in words, by name.
using Settings = std::map<std::string, std::string>;

struct Manifest {
  struct Parameter {
    Shape shape;
    std::uint64_t updates = 0;
    double usual_norm = 0;
  };

  struct File {
    std::string name;
    Index bytes = 0;
    Index header_bytes = 0;
    std::string header_checksum{};
    /// By tensor.
    std::map<std::string, std::string> checksums{};
  };

  StepCounters counters;
  NormHistory history;
  bool has_dynamic_scale = false;
  Settings settings;
  std::map<std::string, Parameter> parameters;
  std::vector<File> files;
  std::string extra_checksum;
};

/// With its own checksum.
std::string text_of(const Manifest& manifest);

/// Throws CheckpointError if it is damaged, and StateError if it is of a later format.
Manifest parse_manifest(const std::string& text, const std::filesystem::path& source);

}  // namespace lockstep::checkpoint
