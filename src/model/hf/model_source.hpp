#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "core/random.hpp"
#include "model/families/registry.hpp"
#include "model/hf/model_files.hpp"

namespace lockstep {

/// A model, and where its first weights come from. A stored adapter is merged into them, unless the
/// tuning asks for LoRA, which then goes on from it.
class ModelSource {
 public:
  /// Checks that the tensors fit the config, but reads none of them yet.
  explicit ModelSource(ModelFiles files, const Tuning& tuning = {});
  explicit ModelSource(const std::string& name) : ModelSource(open_model_files(name)) {}

  const std::string& name() const { return files_.name; }
  const ModelFiles& files() const { return files_; }
  const LanguageModel& model() const { return model_; }
  const ModelConfig& config() const { return config_; }
  const ConfigFile& config_file() const { return files_.config; }
  Index parameter_count() const;
  Index trained_parameter_count() const;
  bool has_weights() const { return files_.weights.has_value(); }
  /// If so, the model was not made to read bytes.
  bool has_tokenizer() const { return lockstep::has_tokenizer(files_.companions); }
  const SmallFiles& companions() const { return files_.companions; }

  /// Stored values, which must be finite, or else fresh ones from `random`; from element `first`
  /// on.
  void fill(ParamId id, Index first, std::span<float> values, const Random& random) const;
  /// The same, for a whole tensor.
  std::vector<float> values_of(ParamId id, const Random& random) const;
  /// Tells stored weights apart, or is "none". Checkpoints hold it, so it must not change.
  std::string fingerprint() const;
  /// All but an adapter's, by name.
  std::vector<StoredBytes> stored_weights() const;

 private:
  void match_tensors(const WeightFiles& files);
  void read_stored(const WeightFiles& files, ParamId id, Index first,
                   std::span<float> values) const;

  ModelFiles files_;
  ModelConfig config_;
  LanguageModel model_;
  /// By parameter; empty for an adapter's.
  std::vector<std::string> stored_names_;
  /// Further names that parameters are stored under. They are compared as they are read.
  std::vector<std::pair<ParamId, std::string>> copies_;
};

}  // namespace lockstep
