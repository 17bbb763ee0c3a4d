#include "train/inputs.hpp"

#include <algorithm>
#include <utility>

#include "io/input_file.hpp"

namespace lockstep {
namespace {

[[noreturn]] void refuse_text(const std::string& option, const std::vector<std::string>& paths,
                              const ModelSource& source) {
  std::string inputs;
  for (const std::string& path : paths) inputs += fmt::format(" {}", for_shell(path));
  const char* out = option == "--data" ? "tokens" : "val-tokens";
  reject(
      "{0}:{1} is text, and {2} has a tokenizer of its own. Run `lockstep-tokenize --model {2} "
      "--out {3}{1}`, and then give {0} {3}",
      option, inputs, for_shell(source.name()), out);
}

}  // namespace

std::string for_shell(const std::string& word) {
  if (word.find_first_of(" \t\n!\"#$&'()*;<>?[\\]`{|}~") == std::string::npos) return word;
  std::string quoted = "'";
  for (const char letter : word) quoted += letter == '\'' ? "'\\''" : std::string(1, letter);
  return quoted + "'";
}

ModelSource open_model(const std::string& name) {
  return for_option("--model", [&] { return ModelSource(name); });
}

ModelSource open_trained_model(const std::string& name) {
  ModelSource source = open_model(name);
  require(source.has_weights(), "--model: {} has no weights; give a folder, such as a run's model/",
          name);
  return source;
}

void require_room_to_infer(const ModelSource& source, Index tokens, const Runtime& runtime) {
  const WorkSizes& sizes = runtime.backend().sizes;
  const double bytes =
      activation_bytes(source.config(), {DType::fp32, tokens, sizes.logit_elements}) +
      static_cast<double>(sizes.workspace_bytes + bytes_of<float>(source.parameter_count()));
  runtime.require_memory({bytes}, "--model " + source.name(),
                         "each rank holds all of it, so choose another --device or --model");
}

Index choose_seq_len(std::optional<Index> seq_len, const ModelConfig& config) {
  constexpr Index kLongestUnasked = 2048;
  const Index length = seq_len.value_or(std::min(config.context, kLongestUnasked));
  require(length > 0, "--seq-len must be positive, not {}", length);
  require(length <= config.context, "--seq-len {} is longer than the model's context of {}", length,
          config.context);
  return length;
}

std::shared_ptr<const Corpus> open_corpus(const std::string& option,
                                          const std::vector<std::string>& paths, RawFormat raw,
                                          const ModelSource& source, const Notify& notify,
                                          std::string_view survey) {
  auto corpus = for_option(option, [&] {
    return std::make_shared<const Corpus>(paths, source.config().vocabulary, raw, survey);
  });
  if (corpus->is_text() && source.has_tokenizer()) refuse_text(option, paths, source);
  const auto tell_of_first = [&](const auto& applies, const char* notice) {
    const auto file = std::ranges::find_if(corpus->files(), applies);
    if (file != corpus->files().end())
      notify(fmt::format("{}: {} {}", option, file->path().string(), notice));
  };
  tell_of_first(
      [](const TokenFile& file) { return file.layout().kind == TokenLayout::Kind::assumed_uint16; },
      "has no header, and is read as uint16 tokens; --data-format can say otherwise");
  tell_of_first(
      [&](const TokenFile& file) {
        return corpus->is_text() && extension_of(file.path()) == ".jsonl";
      },
      "is read as plain text, with its JSON; lockstep-tokenize would take out the documents");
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
        return declared > vocabulary ||
               (declared > 0 && declared < vocabulary - vocabulary / 8 - 256);
      },
      "declares another vocabulary than the model's, and may come from another tokenizer");
  return corpus;
}

Windows windows_of(const std::string& what, std::shared_ptr<const Corpus> corpus, Range tokens,
                   Index seq_len, std::optional<Random> shuffle) {
  require(tokens.size() > seq_len,
          "{} is too short: it has {} tokens, and one sequence of --seq-len {} needs {}", what,
          tokens.size(), seq_len, seq_len + 1);
  Windows windows(std::move(corpus), tokens, seq_len, shuffle);
  require(windows.has_a_target(), "{} has no token that counts: its loss mask drops them all",
          what);
  return windows;
}

Index comfortable_batch(const WorkSizes& sizes, Index seq_len) {
  return std::max<Index>(1, sizes.micro_batch_tokens / seq_len);
}

}  // namespace lockstep
