#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/random.hpp"
#include "io/weight_files.hpp"
#include "model/families/registry.hpp"
#include "model/hf/config_file.hpp"

namespace lockstep {

inline constexpr const char* kConfigFile = "config.json";

/// A model and where its first weights come from: a preset or a Hugging Face config.json, whose
/// weights are fresh; or a Hugging Face folder, by its path or its name in the cache. The first of
/// these that a name can be wins.
class ModelSource {
 public:
  /// Checks that the folder's tensors fit its config, but reads none of them yet.
  explicit ModelSource(const std::string& name);

  const std::string& name() const { return name_; }
  const LanguageModel& model() const { return model_; }
  const ModelConfig& config() const { return config_file_.config; }
  const ConfigFile& config_file() const { return config_file_; }
  Index parameter_count() const;
  bool has_weights() const { return weights_.has_value(); }
  /// If so, the model was not made to read bytes.
  bool has_tokenizer() const;
  /// What an export carries along, by file name: the tokenizer, and the settings for generation.
  const std::map<std::string, std::string>& companions() const { return companions_; }

  /// Stored values, which must be finite, or else fresh ones from `random`; from element `first`
  /// on.
  void fill(ParamId id, Index first, std::span<float> values, const Random& random) const;
  /// The same, for a whole tensor.
  std::vector<float> values_of(ParamId id, const Random& random) const;
  /// Tells stored weights apart, or is "none". Checkpoints hold it, so it must not change.
  std::string fingerprint() const;

 private:
  void open_folder(const std::filesystem::path& folder);
  void match_tensors(const WeightFiles& files);

  std::string name_;
  ConfigFile config_file_;
  LanguageModel model_;
  std::optional<WeightFiles> weights_;
  /// By parameter.
  std::vector<std::string> stored_names_;
  /// Further names that parameters are stored under. They are compared as they are read.
  std::vector<std::pair<ParamId, std::string>> copies_;
  std::map<std::string, std::string> companions_;
};

}  // namespace lockstep
