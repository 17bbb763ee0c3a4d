#include "train/data/corpus_checks.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "io/file_list.hpp"
#include "io/foreign_format.hpp"
#include "io/vocabulary_hash.hpp"
#include "train/inputs.hpp"

namespace lockstep {
namespace {

std::string advice_to_tokenize(const CorpusRequest& request, const ModelSource& source) {
  constexpr Index kGpt2Vocabulary = 50257;
  std::string inputs;
  for (const std::string& path : request.paths) inputs += ' ' + for_shell(path);
  const bool needs_other_model =
      !source.has_tokenizer() && source.config().vocabulary < kGpt2Vocabulary;
  return fmt::format(
      "run `lockstep-tokenize --model {0} --out {1}{2}`, and then give {3} {1}{4}",
      source.has_tokenizer() ? for_shell(source.files().tokenizer_name()) : "openai-community/gpt2",
      request.option == "--data" ? "tokens" : "val-tokens", inputs, request.option,
      needs_other_model ? " and a --model with that vocabulary, such as gpt2" : "");
}

void tell_of_passed_over(const std::string& option, const Corpus& corpus, const Notify& notify) {
  constexpr std::size_t kMostNamed = 10;
  std::vector<std::string> names;
  for (const std::filesystem::path& path : corpus.passed_over()) names.push_back(path.string());
  if (names.size() > kMostNamed) {
    names[kMostNamed] = fmt::format("and {} more", names.size() - kMostNamed);
    names.resize(kMostNamed + 1);
  }
  if (!names.empty()) notify(fmt::format("{}: passed over {}", option, fmt::join(names, ", ")));
}

}  // namespace

std::shared_ptr<const Corpus> open_corpus(const CorpusRequest& request, const ModelSource& source,
                                          const Notify& notify, std::string_view survey) {
  const std::string& option = request.option;
  const RawFormat raw = request.raw;
  auto corpus = for_option(option, [&] {
    try {
      return std::make_shared<const Corpus>(request.paths, source.config().vocabulary, raw, survey,
                                            request.out);
    } catch (const NeedsTokenizing& error) {
      reject("{}; {}", error.what(), advice_to_tokenize(request, source));
    }
  });
  require(!corpus->is_text() || !source.has_tokenizer(),
          "{}: {} is text, and {} has a tokenizer of its own; {}", option, corpus->name(),
          source.name(), advice_to_tokenize(request, source));
  tell_of_passed_over(option, *corpus, notify);
  const auto tell_of_first = [&](const auto& applies, const std::string& notice) {
    const auto file = std::ranges::find_if(corpus->files(), applies);
    if (file != corpus->files().end())
      notify(fmt::format("{}: {} {}", option, file->path().string(), notice));
  };
  tell_of_first(
      [](const TokenFile& file) { return file.layout().kind == TokenLayout::Kind::assumed_uint16; },
      "has no header, and is read as uint16 tokens; --data-format can say otherwise");
  tell_of_first(
      [&](const TokenFile& file) {
        return corpus->is_text() && raw == RawFormat::automatic && is_named_as_records(file.path());
      },
      "is read as plain text, field names and all. To train on its records: " +
          advice_to_tokenize(request, source));
  const Index vocabulary = source.config().vocabulary;
  tell_of_first(
      [&](const TokenFile& /*file*/) {
        return corpus->is_text() && raw == RawFormat::automatic && source.has_weights() &&
               vocabulary > 256;
      },
      "is read as a token per byte, since the model has no tokenizer files. If it was trained with "
      "a tokenizer, use lockstep-tokenize; if not, say --data-format text");
  tell_of_first(
      [&](const TokenFile& file) {
        // A model may have a few more rows than its tokenizer has tokens.
        const Index declared = file.layout().vocabulary;
        const bool is_checked = file.layout().shard.id != 0 && source.has_tokenizer();
        return !is_checked && (declared > vocabulary ||
                               (declared > 0 && declared < vocabulary - vocabulary / 8 - 256));
      },
      "declares another vocabulary than the model's, and may come from another tokenizer");
  return corpus;
}

void require_one_tokenizer(std::span<const std::shared_ptr<const Corpus>> corpora,
                           const ModelSource& source) {
  const TokenFile* first = nullptr;
  for (const auto& corpus : corpora) {
    for (const TokenFile& file : corpus->files()) {
      const ShardInfo& shard = file.layout().shard;
      if (shard.id == 0) continue;
      if (first == nullptr) first = &file;
      require(shard.tokenizer_hash == first->layout().shard.tokenizer_hash,
              "{} was made with the tokenizer of {}, and {} with another, that of {}; tokenize all "
              "data with one",
              first->path().string(), first->layout().shard.tokenizer_name, file.path().string(),
              shard.tokenizer_name);
    }
  }
  const auto own = source.companions().find(kTokenizerFile);
  if (first == nullptr || own == source.companions().end()) return;
  require(vocabulary_hash(own->second, source.files().tokenizer_name() + "/tokenizer.json") ==
              first->layout().shard.tokenizer_hash,
          "{} was made with the tokenizer of {}, and --model {} has another; run "
          "`lockstep-tokenize --model {}` on the data",
          first->path().string(), first->layout().shard.tokenizer_name, source.name(),
          for_shell(source.files().tokenizer_name()));
}

Packing resolve_packing(Packing asked, std::span<const std::shared_ptr<const Corpus>> corpora) {
  const TokenFile* unbounded = nullptr;
  bool has_conversations = false;
  for (const auto& corpus : corpora) {
    for (const TokenFile& file : corpus->files()) {
      if (unbounded == nullptr && file.layout().bounds == TokenLayout::Bounds::nothing)
        unbounded = &file;
      has_conversations |= file.layout().shard.content == ShardInfo::Content::conversations;
    }
  }
  if (asked == Packing::stream || (asked == Packing::automatic && !has_conversations))
    return Packing::stream;
  if (unbounded == nullptr) return Packing::documents;
  reject(
      "--packing documents{}: {} does not say where its documents start; make it again with "
      "lockstep-tokenize, or give --packing stream",
      asked == Packing::automatic ? ", the default for conversations" : "",
      unbounded->path().string());
}

}  // namespace lockstep
