#include "io/hub_cache.hpp"

#include <algorithm>
#include <array>
#include <locale>
#include <string_view>
#include <utility>

#include "core/environment.hpp"
#include "core/error.hpp"
#include "io/input_file.hpp"

namespace lockstep {
namespace {

std::string variable(const char* name) { return std::string(environment(name)); }

bool is_hub_word(std::string_view word) {
  const auto is_allowed = [](char letter) {
    return std::isalnum(letter, std::locale::classic()) || letter == '-' || letter == '_' ||
           letter == '.';
  };
  return !word.empty() && word.front() != '.' && std::ranges::all_of(word, is_allowed);
}

}  // namespace

std::filesystem::path hub_cache() {
  constexpr std::array<std::pair<const char*, const char*>, 4> kPlaces{
      {{"HF_HUB_CACHE", ""},
       {"HUGGINGFACE_HUB_CACHE", ""},
       {"HF_HOME", "/hub"},
       {"XDG_CACHE_HOME", "/huggingface/hub"}}};
  const auto* place = std::ranges::find_if(
      kPlaces, [](const auto& entry) { return !variable(entry.first).empty(); });
  const std::string path =
      place != kPlaces.end() ? variable(place->first) + place->second : "~/.cache/huggingface/hub";
  return path.starts_with("~/") ? variable("HOME") + path.substr(1) : path;
}

std::optional<HubModel> HubModel::named(const std::string& text) {
  const std::size_t at = text.find('@');
  const HubModel model{text.substr(0, at), at == std::string::npos ? "main" : text.substr(at + 1)};
  const std::size_t slash = model.name.find('/');
  const bool is_name = is_hub_word(model.name.substr(0, slash)) &&
                       is_hub_word(model.name.substr(slash + 1)) && is_hub_word(model.revision) &&
                       extension_of(model.name) != ".json";
  return is_name ? std::optional(model) : std::nullopt;
}

std::filesystem::path HubModel::snapshot() const {
  std::string folder = "models--" + name;
  if (folder.find('/') != std::string::npos) folder.replace(folder.find('/'), 1, "--");
  const std::filesystem::path repository = hub_cache() / folder;
  std::string commit = revision;
  if (is_there(repository / "refs" / revision)) {
    const InputFile reference(repository / "refs" / revision);
    commit = reference.read({0, std::min<Index>(reference.size(), 256)});
    commit.resize(commit.find_last_not_of(" \r\n") + 1);
  }
  const std::filesystem::path path = repository / "snapshots" / commit;
  return is_hub_word(commit) && is_there(path) ? path : std::filesystem::path();
}

std::filesystem::path folder_or_snapshot(const std::string& name) {
  if (is_there(name)) return name;
  const std::optional<HubModel> hub = HubModel::named(name);
  return hub ? hub->snapshot() : std::filesystem::path();
}

std::string HubModel::download_command() const {
  return fmt::format("hf download {}{}", name, revision == "main" ? "" : " --revision " + revision);
}

}  // namespace lockstep
