#include "model/hf/companions.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "core/error.hpp"
#include "io/hub_cache.hpp"
#include "io/input_file.hpp"
#include "io/json.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr const char* kTokenizerSettings = "tokenizer_config.json";
constexpr std::array kTokenizerFiles{kTokenizerFile, "tokenizer.model", "vocab.json",
                                     kTokenizerSettings};
constexpr std::array kOtherCompanions{
    "merges.txt",          "added_tokens.json",  "special_tokens_map.json",
    "chat_template.jinja", "chat_template.json", "generation_config.json"};

/// transformers 5 writes two of a tokenizer's settings as 4 cannot read them, and reads either
/// form.
void make_portable(std::string& text, const fs::path& path) {
  Json settings = parse_json_object(text, path, {.bytes = 1 << 26, .values = 1 << 22});
  const bool has_list =
      settings.contains("extra_special_tokens") && settings["extra_special_tokens"].is_array();
  const bool has_new_class = settings.value("tokenizer_class", Json()) == "TokenizersBackend";
  if (has_list) {
    Json tokens = std::move(settings["extra_special_tokens"]);
    settings.erase("extra_special_tokens");
    settings["additional_special_tokens"] = std::move(tokens);
  }
  if (has_new_class) settings["tokenizer_class"] = "PreTrainedTokenizerFast";
  if (has_list || has_new_class) text = to_text(settings, 2);
}

}  // namespace

bool is_companion(const std::string& name) {
  const auto is_it = [&](const char* each) { return name == each; };
  return std::ranges::any_of(kTokenizerFiles, is_it) ||
         std::ranges::any_of(kOtherCompanions, is_it);
}

bool has_tokenizer(const SmallFiles& companions) {
  return std::ranges::any_of(kTokenizerFiles,
                             [&](const char* name) { return companions.contains(name); });
}

std::string read_small_file(const fs::path& path) {
  const InputFile file(path);
  require(file.size() <= Index{1} << 30, "{} is larger than 1 GiB", path.string());
  return file.read({0, file.size()});
}

SmallFiles read_companions(const fs::path& folder) {
  SmallFiles files;
  const auto carry = [&](const char* name) {
    if (is_there(folder / name)) files[name] = read_small_file(folder / name);
  };
  std::ranges::for_each(kTokenizerFiles, carry);
  std::ranges::for_each(kOtherCompanions, carry);
  if (const auto settings = files.find(kTokenizerSettings); settings != files.end())
    make_portable(settings->second, folder / kTokenizerSettings);
  return files;
}

SmallFiles read_tokenizer(const std::string& name) {
  const fs::path path = folder_or_snapshot(name);
  const std::optional<HubModel> hub = is_there(name) ? std::nullopt : HubModel::named(name);
  std::error_code unreadable;  // Opening it will name the cause.
  const bool is_file = !path.empty() && !fs::is_directory(path, unreadable);
  const fs::path file = is_file ? path : path / kTokenizerFile;
  require(!path.empty() && is_there(file), "found no {} for {}{}", kTokenizerFile, name,
          hub ? fmt::format("; download it with: {} --include '*.json' --include '*.jinja'",
                            hub->download_command())
              : "");
  SmallFiles files = file.filename() == kTokenizerFile
                         ? read_companions(file.parent_path())
                         : SmallFiles{{kTokenizerFile, read_small_file(file)}};
  files.erase("generation_config.json");  // It is another model's.
  // Without a class, `transformers` would take that of the model's family.
  files.try_emplace(kTokenizerSettings, R"({"tokenizer_class": "PreTrainedTokenizerFast"})");
  return files;
}

}  // namespace lockstep
