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

/// From Meta's published configs. The 1B is Llama 3.2, and the others 3.1.
std::optional<ConfigFile> llama3_preset(const std::string& name) {
  struct Sizes {
    std::string_view name;
    Index layers, width, heads, mlp_width;
  };
  for (const Sizes& sizes :
       {Sizes{"llama3-1b", 16, 2048, 32, 8192}, Sizes{"llama3-8b", 32, 4096, 32, 14336},
        Sizes{"llama3-70b", 80, 8192, 64, 28672}}) {
    if (sizes.name != name) continue;
    const bool is_small = name == "llama3-1b";
    const Json config = {{"model_type", "llama"},
                         {"num_hidden_layers", sizes.layers},
                         {"hidden_size", sizes.width},
                         {"num_attention_heads", sizes.heads},
                         {"num_key_value_heads", 8},
                         {"intermediate_size", sizes.mlp_width},
                         {"vocab_size", 128256},
                         {"max_position_embeddings", 131072},
                         {"rms_norm_eps", 1e-5},
                         {"tie_word_embeddings", is_small},
                         {"bos_token_id", 128000},
                         {"eos_token_id", 128001},
                         {"rope_parameters",
                          {{"rope_type", "llama3"},
                           {"rope_theta", 500000},
                           {"factor", is_small ? 32 : 8},
                           {"low_freq_factor", 1},
                           {"high_freq_factor", 4},
                           {"original_max_position_embeddings", 8192}}}};
    return parse_config(config.dump(), name);
  }
  return std::nullopt;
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
  // After paths, since a folder of real weights may well have such a name.
  if (const std::optional<ConfigFile> preset = llama3_preset(name)) return {name, *preset};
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
