#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

namespace lockstep {

using Json = nlohmann::json;

/// Throws InputError that names `source`, the file that the text came from.
Json parse_json_object(std::string_view text, const std::filesystem::path& source);

/// On one line if `indent` is negative. Paths need not be UTF-8, so bad bytes are replaced.
template <class AnyJson>
std::string to_text(const AnyJson& json, int indent = -1) {
  return json.dump(indent, ' ', false, AnyJson::error_handler_t::replace) + '\n';
}

}  // namespace lockstep
