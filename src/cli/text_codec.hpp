#pragma once

#include <memory>
#include <set>
#include <string>
#include <vector>

#include "model/hf/model_source.hpp"

namespace lockstep {

struct PromptText {
  std::string text;
  /// If so, it is a user's message, for the model's chat template.
  bool is_chat = false;
  std::string system;
};

struct Prompt {
  std::vector<Token> tokens;
  /// A model may have more logits than there are tokens.
  Index vocabulary;
  /// Those that end the text.
  std::set<Token> stops{};
};

/// From one prompt to tokens, and from those that follow it back to text.
class TextCodec : public Interface {
 public:
  virtual Prompt encode(const PromptText& prompt) = 0;
  /// What the next token adds, which may be nothing until a character is whole.
  virtual std::string decode(Token token) = 0;
};

/// The model's tokenizer, which runs in lockstep-tokenize; or with none, a token per byte.
std::unique_ptr<TextCodec> make_text_codec(const ModelSource& source);

}  // namespace lockstep
