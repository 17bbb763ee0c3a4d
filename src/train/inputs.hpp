#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "api/runtime.hpp"
#include "core/error.hpp"
#include "model/model_source.hpp"
#include "train/windows.hpp"

// Opens what the commands' options name. Each fault is an InputError that names the option.

namespace lockstep {

ModelSource open_model(const std::string& name);
/// As open_model(), but only for a folder with weights, and if they fit in memory.
ModelSource open_trained_model(const std::string& name, const Runtime& runtime);

/// Tells `notify` if the model has a tokenizer, which reading bytes ignores.
void note_tokenizer(const ModelSource& source, const Notify& notify);

/// The model's context, unless a length is given.
Index choose_seq_len(std::optional<Index> seq_len, const Gpt2Config& config);

std::shared_ptr<const Corpus> open_corpus(std::string_view option,
                                          const std::vector<std::string>& paths,
                                          const Gpt2Config& config);

/// Throws unless `tokens` make at least one window. `what` says whose they are.
void require_a_window(const std::string& what, Index tokens, Index seq_len);

/// Sequences per pass: enough for full speed, and few enough to bound the activations.
Index comfortable_batch(const Runtime& runtime, Index seq_len);

}  // namespace lockstep
