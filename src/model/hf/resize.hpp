#pragma once

#include <optional>

#include "model/hf/config_file.hpp"

namespace lockstep {

/// What --width, --layers and --heads put in place of a config's.
struct ModelSize {
  std::optional<Index> width{};
  std::optional<Index> layers{};
  std::optional<Index> heads{};

  bool is_given() const { return width || layers || heads; }
};

/// The MLP keeps its ratio to the width, and the keys' heads theirs to the queries'. Throws
/// InputError.
ConfigFile resized(const ConfigFile& file, const ModelSize& size);

}  // namespace lockstep
