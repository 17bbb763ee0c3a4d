#include "io/json.hpp"

#include "core/error.hpp"

namespace lockstep {

Json parse_json_object(std::string_view text, const std::filesystem::path& source) {
  // Copying and printing JSON recurse, so depth must not be left to the file.
  static constexpr int kDeepest = 64;
  const auto limit_depth = [&](int depth, Json::parse_event_t, const Json&) {
    require(depth <= kDeepest, "{}: JSON nested more than {} deep", source.string(), kDeepest);
    return true;
  };
  try {
    Json json = Json::parse(text, limit_depth);
    require(json.is_object(), "{}: expected a JSON object, and found {}", source.string(),
            json.type_name());
    return json;
  } catch (const Json::exception& error) {
    const std::string_view cause = error.what();  // "[json.exception.kind.id] The cause"
    reject("{} is not valid JSON: {}", source.string(), cause.substr(cause.find("] ") + 2));
  }
}

}  // namespace lockstep
