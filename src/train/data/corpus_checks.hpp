#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/error.hpp"
#include "model/hf/model_source.hpp"
#include "train/data/epoch_layout.hpp"

// Whether some data suits a model. Each fault is an InputError that names the option.

namespace lockstep {

/// What one option names, or one of its arguments.
struct CorpusRequest {
  std::string option;
  std::vector<std::string> paths;
  RawFormat raw = RawFormat::automatic;
  /// The run's folder.
  std::string out{};
};

/// Tells `notify` what it has passed over, and what it has had to assume.
std::shared_ptr<const Corpus> open_corpus(const CorpusRequest& request, const ModelSource& source,
                                          const Notify& notify, std::string_view survey = {});

/// Of the shards that say, and of the model if it has one.
void require_one_tokenizer(std::span<const std::shared_ptr<const Corpus>> corpora,
                           const ModelSource& source);

/// Throws for documents, if a file does not say where they start.
Packing resolve_packing(Packing asked, std::span<const std::shared_ptr<const Corpus>> corpora);

}  // namespace lockstep
