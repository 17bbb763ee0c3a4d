#include "io/vocabulary_hash.hpp"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "core/error.hpp"
#include "io/json.hpp"

namespace lockstep {

std::uint64_t vocabulary_hash(std::string_view text, const std::filesystem::path& source) {
  const Json tokenizer = parse_json_object(text, source, {.bytes = 1 << 28, .values = 1 << 24});
  std::vector<std::pair<Index, std::string>> entries;
  try {
    const Json& vocabulary = tokenizer.at("model").at("vocab");
    for (const auto& [token, value] : vocabulary.items()) {
      if (vocabulary.is_array()) {  // Unigram's, of tokens and scores.
        entries.emplace_back(entries.size(), value.at(0));
      } else {
        entries.emplace_back(is_count(value) ? value.get<Index>() : -1, token);
      }
    }
  } catch (const Json::exception&) {
    reject("{} has no vocabulary", source.string());
  }
  std::ranges::sort(entries);
  constexpr std::uint64_t kPrime = std::uint64_t{0} - 59;
  __extension__ unsigned __int128 hash = 0;
  for (const auto& [id, token] : entries) {
    for (const unsigned char byte : fmt::format("{} {}\n", id, token))
      hash = (hash << 8 | byte) % kPrime;
  }
  return static_cast<std::uint64_t>(hash);
}

}  // namespace lockstep
