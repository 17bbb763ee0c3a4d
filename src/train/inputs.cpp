#include "train/inputs.hpp"

#include <algorithm>

namespace lockstep {

ModelSource open_model(const std::string& name) {
  return for_option("--model", [&] { return ModelSource(name); });
}

ModelSource open_trained_model(const std::string& name, const Runtime& runtime) {
  ModelSource source = open_model(name);
  require(source.has_weights(), "--model: {} has no weights; give a folder, such as a run's model/",
          name);
  const Gpt2Config& config = source.config();
  const WorkSizes& sizes = runtime.backend().sizes;
  double bytes = activation_bytes(config, DType::fp32, std::max(config.context, sizes.pass_tokens),
                                  sizes.logit_elements, false);
  bytes += static_cast<double>(sizes.workspace_bytes);
  for (const ParamSpec& spec : source.model().params.specs()) {
    bytes += static_cast<double>(bytes_of<float>(spec.size()));
  }
  runtime.require_memory({bytes}, "--model " + name,
                         "each rank holds all of it, so choose another --device or --model");
  return source;
}

void note_tokenizer(const ModelSource& source, const Notify& notify) {
  if (!source.has_tokenizer()) return;
  notify(
      "the model has a tokenizer of its own, which is not used: each byte of the data is a token");
}

Index choose_seq_len(std::optional<Index> seq_len, const Gpt2Config& config) {
  const Index length = seq_len.value_or(config.context);
  require(length > 0, "--seq-len must be positive, not {}", length);
  require(length <= config.context, "--seq-len {} is longer than the model's context of {}", length,
          config.context);
  return length;
}

std::shared_ptr<const Corpus> open_corpus(std::string_view option,
                                          const std::vector<std::string>& paths,
                                          const Gpt2Config& config) {
  return for_option(option,
                    [&] { return std::make_shared<const Corpus>(paths, config.vocabulary); });
}

void require_a_window(const std::string& what, Index tokens, Index seq_len) {
  require(tokens > seq_len,
          "{} is too short: it has {} tokens, and one sequence of --seq-len {} needs {}", what,
          tokens, seq_len, seq_len + 1);
}

Index comfortable_batch(const Runtime& runtime, Index seq_len) {
  return std::max<Index>(1, runtime.backend().sizes.pass_tokens / seq_len);
}

}  // namespace lockstep
