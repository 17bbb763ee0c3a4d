#include "model/hf/rope_fields.hpp"

#include <cfloat>

#include "core/error.hpp"

namespace lockstep {
namespace {

/// From `rope_scaling` or `rope_parameters`, over what the top of the file says.
Rope rope_in(const ConfigFields& top, const char* name, double theta, Index context) {
  const Json json = top.has(name) ? top.json()[name] : Json::object();
  require(json.is_object(), "{}: {} must be an object or null", top.place(), name);
  const ConfigFields fields(json, fmt::format("{}: {}", top.place(), name));
  const char* type_field = json.contains("rope_type") ? "rope_type" : "type";
  fields.require_one_of(type_field, {"default", "linear", "llama3"});
  const std::string type = json.value(type_field, "default");
  fields.require_one_of("type", {type});
  fields.require_one_of("partial_rotary_factor", {1, nullptr});

  Rope rope{.theta = fields.number("rope_theta", theta, 1)};
  if (type != "default") {
    rope.scaling = type == "linear" ? Rope::Scaling::linear : Rope::Scaling::llama3;
    rope.factor = fields.number("factor", nullptr, 1e-3);
  }
  if (type == "llama3") {
    rope.low_freq_factor = fields.number("low_freq_factor", nullptr, FLT_MIN);
    rope.high_freq_factor = fields.number("high_freq_factor", nullptr, FLT_MIN);
    rope.original_context = fields.extent("original_max_position_embeddings", context);
    require(rope.high_freq_factor > rope.low_freq_factor,
            "{}: high_freq_factor must exceed low_freq_factor", fields.place());
    top.require_one_of("original_max_position_embeddings", {rope.original_context, nullptr});
  }
  const Json used = json_of(rope);
  for (const auto& [key, value] : json.items()) {
    require(
        used.contains(key) || value.is_null() || key == "type" || key == "partial_rotary_factor",
        "{}: {} is not supported for the type {}", fields.place(), key, type);
  }
  return rope;
}

}  // namespace

Json json_of(const Rope& rope) {
  Json json = {{"rope_type", "default"}, {"rope_theta", rope.theta}};
  if (rope.scaling != Rope::Scaling::none)
    json.update({{"rope_type", "linear"}, {"factor", rope.factor}});
  if (rope.scaling == Rope::Scaling::llama3) {
    json.update({{"rope_type", "llama3"},
                 {"low_freq_factor", rope.low_freq_factor},
                 {"high_freq_factor", rope.high_freq_factor},
                 {"original_max_position_embeddings", rope.original_context}});
  }
  return json;
}

Rope read_rope(const ConfigFields& fields, Index context) {
  const bool has_theta = fields.has("rope_theta");
  const double theta = has_theta ? fields.number("rope_theta", nullptr, 1) : Rope().theta;
  const char* name = fields.has("rope_parameters") ? "rope_parameters" : "rope_scaling";
  const Rope rope = rope_in(fields, name, theta, context);
  require(!has_theta || rope.theta == theta, "{}: rope_theta is {}, and {} in {}", fields.place(),
          theta, rope.theta, name);
  require(
      !fields.has("rope_scaling") || rope_in(fields, "rope_scaling", rope.theta, context) == rope,
      "{}: rope_scaling and rope_parameters disagree; remove the wrong one", fields.place());
  return rope;
}

}  // namespace lockstep
