#include "model/hf/model_files.hpp"

#include "core/error.hpp"
#include "io/hub_cache.hpp"
#include "io/input_file.hpp"
#include "model/families/registry.hpp"

namespace lockstep {
namespace {

ModelFiles files_in(const std::filesystem::path& folder, const std::string& name) {
  return {name, read_config(folder / kConfigFile), WeightFiles(folder), read_companions(folder)};
}

}  // namespace

ModelFiles open_model_files(const std::string& name) {
  if (const std::optional<ModelConfig> preset = preset_named(name))
    return {name, describe_gpt2(*preset)};
  if (is_there(name)) {
    std::error_code unreadable;  // Opening it will name the cause.
    if (std::filesystem::is_directory(name, unreadable)) return files_in(name, name);
    require(extension_of(name) != ".safetensors",
            "{} holds weights alone; give its folder, which has their {}", name, kConfigFile);
    return {name, read_config(name)};
  }
  const std::string unknown =
      fmt::format("{} is not a preset ({}), a config file or a folder", name, kPresets);
  const std::optional<HubModel> hub = HubModel::named(name);
  if (!hub) throw InputError(unknown);
  const std::filesystem::path snapshot = hub->snapshot();
  require(!snapshot.empty() && is_there(snapshot / kConfigFile) && WeightFiles::are_in(snapshot),
          "{}, nor are its config and safetensors in {}; if it is on the Hugging Face Hub, "
          "download it with: {}",
          unknown, hub_cache().string(), hub->download_command());
  return files_in(snapshot, name);
}

}  // namespace lockstep
