#include "cli/text_codec.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "io/input_file.hpp"
#include "io/json.hpp"
#include "study/subprocess.hpp"

namespace lockstep {
namespace {

class ByteCodec final : public TextCodec {
 public:
  explicit ByteCodec(Index vocabulary) : vocabulary_(std::min<Index>(vocabulary, 256)) {}

  Prompt encode(const PromptText& prompt) override {
    require(!prompt.is_chat, "--chat needs a model with a tokenizer and a chat template");
    std::vector<Token> tokens;
    for (const unsigned char byte : prompt.text.empty() ? "\n" : prompt.text) {
      require(byte < vocabulary_, "--prompt: byte {} is outside the model's vocabulary of {}", byte,
              vocabulary_);
      tokens.push_back(byte);
    }
    return {tokens, vocabulary_};
  }
  std::string decode(Token token) override { return {static_cast<char>(token)}; }

 private:
  Index vocabulary_;
};

std::string tokenizer_program() {
  constexpr const char* kName = "lockstep-tokenize";
  const auto beside = std::filesystem::read_symlink("/proc/self/exe").replace_filename(kName);
  return is_there(beside) ? beside.string() : kName;
}

/// python/_lockstep_text/codec.py is the other end.
class TokenizerCodec final : public TextCodec {
 public:
  explicit TokenizerCodec(const ModelSource& source)
      : source_(source), library_({tokenizer_program(), "--codec"}) {}

  Prompt encode(const PromptText& prompt) override {
    SmallFiles files = source_.companions();
    files.erase("tokenizer.model");
    files[kConfigFile] = source_.config_file().text;
    const Json answer = ask({{"name", source_.files().tokenizer_name()},
                             {"files", files},
                             {"prompt", prompt.text},
                             {"chat", prompt.is_chat},
                             {"system", prompt.system}});
    const Index vocabulary = source_.config().vocabulary;
    Prompt encoded{answer.at("tokens"), std::min<Index>(vocabulary, answer.at("vocabulary")),
                   answer.at("stops")};
    require(std::ranges::max(encoded.tokens) < vocabulary,
            "--prompt: token {} is outside the model's vocabulary of {}",
            std::ranges::max(encoded.tokens), vocabulary);
    return encoded;
  }
  std::string decode(Token token) override { return ask({{"token", token}}).at("text"); }

 private:
  Json ask(const Json& request) {
    Json answer = Json::parse(library_.ask(to_text(request)));
    if (answer.contains("error")) throw InputError(answer["error"].get<std::string>());
    return answer;
  }

  const ModelSource& source_;
  Coprocess library_;
};

}  // namespace

std::unique_ptr<TextCodec> make_text_codec(const ModelSource& source) {
  if (source.has_tokenizer()) return std::make_unique<TokenizerCodec>(source);
  return std::make_unique<ByteCodec>(source.config().vocabulary);
}

}  // namespace lockstep
