#pragma once

#include <filesystem>
#include <functional>

#include "comm/host_group.hpp"
#include "model/hf/model_source.hpp"

// All is collective, and no rank holds a whole tensor.

namespace lockstep {

/// Writes a model's or an adapter's folder, which appears whole or not at all. `write_weights` puts
/// model.safetensors, or its shards, into the draft that it is given. In a folder that exists, the
/// companions stay as they are, since the user may have edited them.
void write_export(const HostGroup& world, const std::filesystem::path& folder,
                  const SmallFiles& files,
                  const std::function<void(const std::filesystem::path&)>& write_weights);

/// The first values of the parameters that `source` would train. Each file has one writer.
void write_weights_of(const HostGroup& world, const ModelSource& source,
                      const std::filesystem::path& folder, DType dtype, Index shard_bytes);

}  // namespace lockstep
