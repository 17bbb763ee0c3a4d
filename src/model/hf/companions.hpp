#pragma once

#include <filesystem>
#include <map>
#include <string>

// The files that an export carries along: the tokenizer, the chat template and the settings for
// generation. They are held in memory, since their folder may be gone by then.

namespace lockstep {

/// Contents by file name.
using SmallFiles = std::map<std::string, std::string>;

inline constexpr const char* kTokenizerFile = "tokenizer.json";

bool is_companion(const std::string& name);
bool has_tokenizer(const SmallFiles& companions);
SmallFiles read_companions(const std::filesystem::path& folder);
/// From a folder, a tokenizer.json, or a name in the Hugging Face cache.
SmallFiles read_tokenizer(const std::string& name);

std::string read_small_file(const std::filesystem::path& path);

}  // namespace lockstep
