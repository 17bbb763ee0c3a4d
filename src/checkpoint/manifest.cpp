#include "checkpoint/manifest.hpp"

#include <cfloat>
#include <cmath>

#include "core/error.hpp"
#include "core/hasher.hpp"
#include "io/json.hpp"

namespace lockstep::checkpoint {
namespace {

/// The text starts like this in every version, so that damage is never taken for a later one.
constexpr std::string_view kOpening = "{\n \"checksum\": \"";
constexpr const char* kFormatName = "lockstep checkpoint";

/// That of the text with zeros in place of the checksum.
std::string checksum_of(std::string text) {
  return hash_of(text.replace(kOpening.size(), Hasher::kDigits, Hasher::kDigits, '0'));
}

std::uint64_t counter_in(const Json& json, const char* name) { return count_in(json, name, "it"); }

double norm_from(const Json& json) {
  require(json.is_number() && json >= 0, "{} is no norm", json.dump());
  return json;
}

Manifest::File file_from(const Json& json) {
  Manifest::File file{json.at("name"), count_in(json, "bytes", "it"),
                      count_in(json, "header_bytes", "it"), json.at("header_checksum"),
                      json.at("checksums")};
  require(file.name.find('/') == std::string::npos, "the file {} lies elsewhere", file.name);
  require(file.header_bytes <= file.bytes && file.bytes < Index{1} << 48,
          "the lengths of {} cannot be right", file.name);
  return file;
}

Manifest manifest_from(const Json& json) {
  Manifest manifest;
  const Json& scaler = json.at("loss_scaler");
  const double scale = scaler.at("scale");
  require(scale >= FLT_MIN && scale <= FLT_MAX, "the loss scale is {}", scale);
  manifest.counters = {.updates = counter_in(json, "updates"),
                       .skips = counter_in(json, "skips"),
                       .skips_in_a_row = counter_in(json, "skips_in_a_row"),
                       .clean_steps = count_in(scaler, "clean_steps", "it"),
                       .loss_scale = static_cast<float>(scale)};
  manifest.counters.gradient_noise = json.value("gradient_noise", 0.0);
  manifest.counters.gradient_signal = json.value("gradient_signal", 0.0);
  manifest.has_dynamic_scale = scaler.at("dynamic");
  for (const Json& norm : json.value("recent_norms", Json::array()))
    manifest.history.add(norm_from(norm));
  json.at("settings").get_to(manifest.settings);
  for (const auto& [name, parameter] : json.at("parameters").items()) {
    require(is_list_of_counts(parameter.at("shape")), "the shape of {} cannot be right", name);
    manifest.parameters[name] = {parameter.at("shape"), counter_in(parameter, "updates"),
                                 norm_from(parameter.value("usual_norm", Json(0)))};
  }
  for (const Json& file : json.at("files")) manifest.files.push_back(file_from(file));
  manifest.extra_checksum = json.at("extra_checksum");
  return manifest;
}

}  // namespace

std::string text_of(const Manifest& manifest) {
  const StepCounters& counters = manifest.counters;
  // Keys are sorted, and "checksum" is the first of them.
  Json json = {{"checksum", std::string(Hasher::kDigits, '0')},
               {"format", kFormatName},
               {"version", kFormatVersion},
               {"updates", counters.updates},
               {"skips", counters.skips},
               {"skips_in_a_row", counters.skips_in_a_row},
               {"loss_scaler",
                {{"dynamic", manifest.has_dynamic_scale},
                 {"scale", counters.loss_scale},
                 {"clean_steps", counters.clean_steps}}},
               {"settings", manifest.settings},
               {"parameters", Json::object()},
               {"files", Json::array()},
               {"extra_checksum", manifest.extra_checksum}};
  if (std::isnormal(counters.gradient_noise + counters.gradient_signal))
    json.update({{"gradient_noise", counters.gradient_noise},
                 {"gradient_signal", counters.gradient_signal}});
  for (const auto& [name, parameter] : manifest.parameters)
    json["parameters"][name] = {{"shape", parameter.shape},
                                {"updates", parameter.updates},
                                {"usual_norm", parameter.usual_norm}};
  for (Index i = 0; i < manifest.history.size(); ++i)
    json["recent_norms"].push_back(manifest.history[i]);
  for (const Manifest::File& file : manifest.files) {
    json["files"].push_back({{"name", file.name},
                             {"bytes", file.bytes},
                             {"header_bytes", file.header_bytes},
                             {"header_checksum", file.header_checksum},
                             {"checksums", file.checksums}});
  }
  std::string text = to_text(json, 1);
  return text.replace(kOpening.size(), Hasher::kDigits, checksum_of(text));
}

Manifest parse_manifest(const std::string& text, const std::filesystem::path& source) {
  const bool is_whole = text.starts_with(kOpening) &&
                        text.substr(kOpening.size(), Hasher::kDigits) == checksum_of(text);
  require<CheckpointError>(is_whole, "{} does not match its checksum", source.string());
  try {
    const Json json =
        parse_json_object(text, source, {.bytes = kLongestExtra, .values = kLongestExtra / 16});
    require(json.at("format") == kFormatName, "it is of another format");
    require<StateError>(json.at("version") == kFormatVersion,
                        "{} is of version {}, and this release reads up to {}; use a later one",
                        source.string(), json.at("version").dump(), kFormatVersion);
    return manifest_from(json);
  } catch (const StateError&) {
    throw;
  } catch (const std::exception& error) {
    reject<CheckpointError>("{} is no manifest: {}", source.string(), error.what());
  }
}

}  // namespace lockstep::checkpoint
