#include "train/inputs.hpp"

#include <algorithm>

namespace lockstep {

std::string for_shell(const std::string& word) {
  if (word.find_first_of(" \t\n!\"#$&'()*;<>?[\\]`{|}~") == std::string::npos) return word;
  std::string quoted = "'";
  for (const char letter : word) quoted += letter == '\'' ? "'\\''" : std::string(1, letter);
  return quoted + "'";
}

void require_room_to_infer(const ModelSource& source, DType dtype, Index tokens,
                           const Runtime& runtime, double more_bytes) {
  const WorkSizes& sizes = runtime.backend().sizes;
  const double bytes =
      more_bytes + activation_bytes(source.config(), {dtype, tokens, sizes.logit_elements}) +
      static_cast<double>(sizes.workspace_bytes + source.parameter_count() * size_of(dtype));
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

Index comfortable_batch(const WorkSizes& sizes, Index seq_len) {
  return std::max<Index>(1, sizes.micro_batch_tokens / seq_len);
}

}  // namespace lockstep
