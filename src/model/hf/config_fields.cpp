#include "model/hf/config_fields.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cfloat>

#include "core/error.hpp"

namespace lockstep {
namespace {

std::string in_brief(const Json& value) { return fmt::format("{:.100}", value.dump()); }

}  // namespace

Index ConfigFields::whole(const char* name, const Json& fallback, Index least, Index most) const {
  const Json value = json_.value(name, fallback);
  const auto is_within = [&](double number) {
    return number >= static_cast<double>(least) && number <= static_cast<double>(most);
  };
  require(value.is_number_integer() && is_within(value.get<double>()),
          "{}: {} must be a whole number from {} to {}, not {}", place_, name, least, most,
          in_brief(value));
  return value.get<Index>();
}

double ConfigFields::number(const char* name, const Json& fallback, double least) const {
  const Json value = json_.value(name, fallback);
  require(value.is_number() && value >= least && value <= FLT_MAX,
          "{}: {} must be a finite number, at least {:.2g}, not {}", place_, name, least,
          in_brief(value));
  return value.get<double>();
}

float ConfigFields::rate(const char* name, double fallback) const {
  return static_cast<float>(std::min(number(name, fallback, 0), 1.0));
}

bool ConfigFields::flag(const char* name, bool fallback) const {
  const Json value = json_.value(name, Json(fallback));
  require(value.is_boolean(), "{}: {} must be true or false, not {}", place_, name,
          in_brief(value));
  return value.get<bool>();
}

void ConfigFields::require_one_of(const char* name, const std::vector<Json>& supported) const {
  if (!json_.contains(name) || std::ranges::find(supported, json_[name]) != supported.end()) return;
  std::vector<std::string> spellings(supported.size());
  std::ranges::transform(supported, spellings.begin(), in_brief);
  reject("{}: {} is {}, and only {} is supported", place_, name, in_brief(json_[name]),
         fmt::join(spellings, " or "));
}

}  // namespace lockstep
