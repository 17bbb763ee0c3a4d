#include "io/json.hpp"

#include <algorithm>
#include <utility>

#include "core/error.hpp"
#include "io/foreign_format.hpp"
#include "io/mapped_file.hpp"

namespace lockstep {
namespace {

/// Follows a parse, keeps nothing, and throws at the first fault or limit.
class JsonMeter final : public Json::json_sax_t {
 public:
  JsonMeter(std::string source, const JsonLimits& limits)
      : source_(std::move(source)), limits_(limits) {}

  bool null() override { return count_value(); }
  bool boolean(bool /*value*/) override { return count_value(); }
  bool number_integer(number_integer_t /*value*/) override { return count_value(); }
  bool number_unsigned(number_unsigned_t /*value*/) override { return count_value(); }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override {
    return count_value();
  }
  bool string(string_t& /*value*/) override { return count_value(); }
  bool binary(binary_t& /*value*/) override { return count_value(); }
  bool start_object(std::size_t /*size*/) override { return descend(); }
  bool start_array(std::size_t /*size*/) override { return descend(); }
  bool end_object() override { return depth_-- > 0; }
  bool end_array() override { return depth_-- > 0; }

  bool key(string_t& /*name*/) override {
    require(depth_ > 1 || ++members_ <= limits_.members, "{} has more than the limit of {} {}",
            source_, limits_.members, limits_.members_name);
    return true;
  }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    const std::string_view cause = error.what();  // "[json.exception.kind.id] The cause"
    reject("{} is not valid JSON: {}", source_, cause.substr(cause.find("] ") + 2, 300));
  }

 private:
  bool count_value() {
    require(++values_ <= limits_.values, "{} has more than the limit of {} JSON values", source_,
            limits_.values);
    return true;
  }

  bool descend() {
    // Copying and printing JSON recurse, so depth must not be left to the file.
    constexpr int kDeepest = 64;
    require(++depth_ <= kDeepest, "{}: JSON nested more than {} deep", source_, kDeepest);
    return count_value();
  }

  std::string source_;
  JsonLimits limits_;
  int depth_ = 0;
  Index values_ = 0;
  Index members_ = 0;
};

}  // namespace

Json parse_json_object(std::string_view text, const std::filesystem::path& source,
                       const JsonLimits& limits) {
  require(std::ssize(text) <= limits.bytes, "{} has {} bytes of JSON, and the limit is {}",
          source.string(), text.size(), limits.bytes);
  JsonMeter meter(source.string(), limits);
  Json::sax_parse(text, &meter);
  Json json = Json::parse(text);
  require(json.is_object(), "{}: expected a JSON object, and found {}", source.string(),
          json.type_name());
  return json;
}

Json read_json_object(const std::filesystem::path& path, const JsonLimits& limits) {
  const MappedFile file(path);
  refuse_wide_text(file.bytes(), path);
  refuse_foreign_format(file.bytes(), path);
  return parse_json_object(file.bytes(), path, limits);
}

bool is_count(const Json& json) { return json.is_number_integer() && json.get<Index>() >= 0; }

bool is_list_of_counts(const Json& json) {
  return json.is_array() && std::ranges::all_of(json.get_ref<const Json::array_t&>(), is_count);
}

Index count_in(const Json& object, const char* name, std::string_view place) {
  const Json& field = object.at(name);
  require(is_count(field), "{} has {:.40} for {}, which is no count", place, field.dump(), name);
  return field;
}

}  // namespace lockstep
