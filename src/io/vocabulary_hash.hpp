#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

namespace lockstep {

/// What shards know their tokenizer by; docs/data.md defines it. It takes the text of a
/// tokenizer.json, and throws InputError that names `source`.
std::uint64_t vocabulary_hash(std::string_view text, const std::filesystem::path& source);

}  // namespace lockstep
