#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "core/random.hpp"
#include "io/safetensors.hpp"
#include "model/gpt2_json.hpp"

namespace lockstep {

inline constexpr const char* kConfigFile = "config.json";
inline constexpr const char* kWeightsFile = "model.safetensors";

/// A model and where its first weights come from: a preset or a Hugging Face config.json, whose
/// weights are fresh; or a Hugging Face folder. A preset's name wins over a file of that name.
class ModelSource {
 public:
  /// Checks that the folder's tensors fit its config, but reads none of them yet.
  explicit ModelSource(const std::string& name);

  const LanguageModel& model() const { return model_; }
  const Gpt2Config& config() const { return config_file_.config; }
  const Gpt2ConfigFile& config_file() const { return config_file_; }
  bool has_weights() const { return weights_.has_value(); }
  /// If so, the model was not made to read bytes.
  bool has_tokenizer() const { return has_tokenizer_; }

  /// Stored values, which must be finite, or else fresh ones from `random`.
  std::vector<float> values_of(ParamId id, const Random& random) const;
  /// Tells stored weights apart, or is "none". Checkpoints hold it, so it must not change.
  std::string fingerprint() const;

 private:
  void open_weights(const std::filesystem::path& folder);
  void match_tensors(const SafetensorsReader& file);

  Gpt2ConfigFile config_file_;
  LanguageModel model_;
  std::optional<SafetensorsReader> weights_;
  /// By parameter.
  std::vector<std::string> stored_names_;
  bool has_tokenizer_ = false;
};

}  // namespace lockstep
