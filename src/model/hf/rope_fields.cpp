#include "model/hf/rope_fields.hpp"

#include <cfloat>

#include "core/error.hpp"
#include "model/layers/rotary.hpp"

namespace lockstep {
namespace {

void read_yarn(const ConfigFields& fields, Rope& rope) {
  // `transformers` takes 0 for absent too.
  const auto given = [&](const char* name, double fallback) {
    const double value = fields.has(name) ? fields.number(name, nullptr, 0) : 0;
    return value > 0 ? value : fallback;
  };
  require(rope.theta > 1, "{}: YaRN needs a rope_theta above 1", fields.place());
  rope.scaling = Rope::Scaling::yarn;
  rope.beta_fast = given("beta_fast", rope.beta_fast);
  rope.beta_slow = given("beta_slow", rope.beta_slow);
  rope.truncate = fields.flag("truncate", true);
  const double above = given("mscale", 0);
  const double below = given("mscale_all_dim", 0);
  const double usual = above > 0 && below > 0 ? yarn_attention_factor(rope.factor, above) /
                                                    yarn_attention_factor(rope.factor, below)
                                              : yarn_attention_factor(rope.factor);
  rope.attention_factor =
      fields.has("attention_factor") ? fields.number("attention_factor", nullptr, FLT_MIN) : usual;
}

/// From `rope_scaling` or `rope_parameters`, over what the top of the file says.
Rope rope_in(const ConfigFields& top, const char* name, double theta, Index context) {
  const Json json = top.has(name) ? top.json()[name] : Json::object();
  require(json.is_object(), "{}: {} must be an object or null", top.place(), name);
  const ConfigFields fields(json, fmt::format("{}: {}", top.place(), name));
  const char* type_field = json.contains("rope_type") ? "rope_type" : "type";
  fields.require_one_of(type_field, {"default", "linear", "llama3", "yarn"});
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
    require(rope.high_freq_factor > rope.low_freq_factor,
            "{}: high_freq_factor must exceed low_freq_factor", fields.place());
  }
  if (type == "yarn") read_yarn(fields, rope);
  if (rope.scaling >= Rope::Scaling::llama3) {
    rope.original_context = fields.extent("original_max_position_embeddings", context);
    top.require_one_of("original_max_position_embeddings", {rope.original_context, nullptr});
  }
  Json used = json_of(rope);
  if (type == "yarn") used.update({{"mscale", 0}, {"mscale_all_dim", 0}, {"truncate", 0}});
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
  if (rope.scaling == Rope::Scaling::yarn) {
    json.update({{"rope_type", "yarn"},
                 {"beta_fast", rope.beta_fast},
                 {"beta_slow", rope.beta_slow},
                 {"attention_factor", rope.attention_factor.value_or(1)},
                 {"original_max_position_embeddings", rope.original_context}});
    if (!rope.truncate) json["truncate"] = false;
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
