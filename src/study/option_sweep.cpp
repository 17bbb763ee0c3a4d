#include "study/option_sweep.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <locale>
#include <set>
#include <sstream>

#include "core/error.hpp"
#include "core/hasher.hpp"
#include "study/csv.hpp"

namespace lockstep {
namespace {

constexpr JsonLimits kSweepLimits{.bytes = 64 << 20, .values = 1 << 22};

std::pair<std::string, std::vector<std::string>> parse_varied(const std::string& text) {
  const std::size_t equals = text.find('=');
  std::string name = text.substr(0, equals);
  name.erase(0, name.find_first_not_of('-'));
  std::ranges::replace(name, '_', '-');
  require(equals != std::string::npos && !name.empty(),
          "--vary takes an option and its values, as in lr=1e-3,3e-3, not '{}'", text);
  require(name != "out" && name != "resume" && name != "help", "--vary cannot vary --{}", name);
  std::vector<std::string> values;
  std::istringstream list(text.substr(equals + 1) + ',');
  for (std::string value; std::getline(list >> std::ws, value, ',');) {
    value.erase(value.find_last_not_of(' ') + 1);
    require(!value.empty(), "--vary {} has an empty value", text);
    require(std::ranges::count(values, value) == 0, "--vary {} has {} twice", name, value);
    values.push_back(value);
  }
  return {name, values};
}

/// A value can be any text, so a name that had to be changed ends in a hash.
std::string folder_name_for(const SweepRun& run) {
  constexpr std::size_t kLongest = 120;
  std::string whole;
  for (const auto& [name, value] : run.options)
    whole += fmt::format("{}{}={}", whole.empty() ? "" : ",", name, value);
  std::string safe = whole.substr(0, kLongest);
  for (char& letter : safe) {
    if (!std::isalnum(letter, std::locale::classic()) &&
        std::string_view("=,.-+%").find(letter) == std::string_view::npos)
      letter = '_';
  }
  return safe == whole ? safe : fmt::format("{}-{:.8}", safe, hash_of(whole));
}

Json as_json(const std::string& typed) {
  const Json value = Json::parse(typed, nullptr, false);
  return value.is_number() || value.is_boolean() ? value : Json(typed);
}

bool has_diverged(const std::string& error) {
  return std::ranges::any_of(
      std::array{"the run diverged", "skipped steps in a row", "every step was skipped"},
      [&](const char* sign) { return error.find(sign) != std::string::npos; });
}

}  // namespace

bool SweepRun::is_over() const {
  const Json status = result.value("status", Json());
  return status == "finished" || status == "diverged";
}

void SweepRun::take_result(const std::filesystem::path& folder, const RunOutcome& outcome) {
  result = {{"status", has_diverged(outcome.error) ? "diverged" : "failed"},
            {"error", outcome.error},
            {"val_loss", nullptr},
            {"loss", nullptr},
            {"tokens", 0},
            {"flops", 0}};
  try {
    const RunLog log(folder);
    const RunLog::Step& last = log.steps.back();
    result.update({{"tokens", std::llround(last.tokens)}, {"flops", last.flops}});
    if (!outcome.error.empty()) return;
    result["status"] = log.summary.value("stopped_by", Json()).is_null() ? "finished" : "stopped";
    if (result["status"] == "finished" && log.has_diverged()) result["status"] = "diverged";
    result.update({{"val_loss", log.summary.value("val_loss", Json())}, {"loss", last.loss}});
  } catch (const InputError& error) {
    if (outcome.error.empty()) result["error"] = error.what();
  }
}

OptionSweep::OptionSweep(const std::vector<std::string>& varied, std::vector<std::string> common,
                         std::span<const std::string> typed)
    : common_(std::move(common)), runs_(1) {
  constexpr std::size_t kMostRuns = 10'000;
  std::erase(common_, "--");
  std::set<std::string> names;
  for (const std::string& text : varied) {
    const auto [name, values] = parse_varied(text);
    require(names.insert(name).second, "--vary has {} twice; give all its values at once", name);
    require(runs_.size() * values.size() <= kMostRuns, "a sweep has at most {} runs", kMostRuns);
    const auto sets_it = [option = "--" + name](const std::string& word) {
      return word.substr(0, word.find('=')) == option;
    };
    require(std::ranges::none_of(typed, sets_it), "--{} is both given and varied", name);
    std::erase_if(common_, sets_it);  // Those are from a file.
    std::vector<SweepRun> longer;
    for (const SweepRun& run : runs_) {
      for (const std::string& value : values)
        longer.emplace_back(run).options.emplace_back(name, value);
    }
    runs_ = std::move(longer);
  }
  for (SweepRun& run : runs_) run.name = folder_name_for(run);
}

Json OptionSweep::rows_in(const std::filesystem::path& file) {
  Json rows = read_json_object(file, kSweepLimits).value("runs", Json());
  const auto is_sound = [](const Json& row) {
    return row.is_object() && row.value("run", Json()).is_string() &&
           row.value("varied", Json()).is_object();
  };
  require(rows.is_array() &&
              std::all_of(rows.begin(), rows.end(), is_sound),  // NOLINT(modernize-use-ranges)
          "{} was not written by lockstep sweep", file.string());
  return rows;
}

void OptionSweep::take_up(const std::filesystem::path& file) {
  const Json before = read_json_object(file, kSweepLimits).value("arguments", Json());
  for (const Json& row : rows_in(file)) {
    const auto run = std::ranges::find(runs_, row["run"].get<std::string>(), &SweepRun::name);
    run != runs_.end() ? void(run->result = row) : other_rows_.push_back(row);
  }
  require(before == Json::parse(to_text(Json(common_))),
          "--out: {} is of a sweep with other options, {}; give those, or another folder",
          file.string(), before.dump());
}

std::vector<std::string> OptionSweep::arguments_of(const SweepRun& run,
                                                   const std::filesystem::path& folder) const {
  std::vector<std::string> words = common_;
  for (const auto& [name, value] : run.options) {
    // Commas part the values of --vary, so spaces stand for those within a list.
    const bool is_list =
        name == "data-weights" || name == "lora-targets" || name == "disable-fast-paths";
    std::string& word = words.emplace_back(fmt::format("--{}={}", name, value));
    if (is_list) std::ranges::replace(word, ' ', ',');
  }
  words.insert(words.end(), {"--resume", "--out=" + (folder / run.name).string()});
  return words;
}

std::vector<Json> OptionSweep::rows() const {
  std::vector<Json> all = other_rows_;
  for (const SweepRun& run : runs_) {
    if (run.result.empty()) continue;
    Json varied = Json::object();
    for (const auto& [name, value] : run.options) varied[name] = as_json(value);
    Json& row = all.emplace_back(varied);
    row.update(run.result);  // A varied --tokens gives way to those that were processed.
    row.update({{"run", run.name}, {"varied", varied}});
  }
  return all;
}

std::string OptionSweep::json() const {
  return to_text(Json{{"arguments", common_}, {"runs", rows()}}, 2);
}

std::string OptionSweep::csv() const {
  std::vector<std::string> columns{"run"};
  for (const auto& option : runs_.front().options) {
    if (option.first != "tokens") columns.push_back(option.first);
  }
  columns.insert(columns.end(), {"val_loss", "loss", "tokens", "flops", "status", "error"});
  return csv_of(columns, rows());
}

}  // namespace lockstep
