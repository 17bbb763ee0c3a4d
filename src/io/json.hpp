#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "core/index.hpp"

namespace lockstep {

using Json = nlohmann::json;

/// Text is measured against these, and against a depth of 64, before anything is built from it.
struct JsonLimits {
  Index bytes;
  /// Of any kind, at any depth.
  Index values;
  /// Of the outermost object, and what they are to the user.
  Index members = values;
  const char* members_name = "fields";
};

/// Throws InputError that names `source`, the file that the text came from.
Json parse_json_object(std::string_view text, const std::filesystem::path& source,
                       const JsonLimits& limits);
Json read_json_object(const std::filesystem::path& path, const JsonLimits& limits);

/// A whole number from 0 that fits an Index. Json's own conversions cast any number, unchecked.
bool is_count(const Json& json);
bool is_list_of_counts(const Json& json);
/// Throws InputError that names `place` and the field, if that is no count.
Index count_in(const Json& object, const char* name, std::string_view place);

/// On one line if `indent` is negative. Paths need not be UTF-8, so bad bytes are replaced.
template <class AnyJson>
std::string to_text(const AnyJson& json, int indent = -1) {
  return json.dump(indent, ' ', false, AnyJson::error_handler_t::replace) + '\n';
}

}  // namespace lockstep
