#include "train/checkpoint_model.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstdlib>
#include <span>
#include <utility>

#include "checkpoint/manifest.hpp"
#include "core/error.hpp"
#include "core/hasher.hpp"
#include "io/input_file.hpp"
#include "io/json.hpp"
#include "model/families/registry.hpp"

namespace lockstep {
namespace {

constexpr std::string_view kMasterPrefix = "master/";

/// SentencePiece's file is no text, and is stored in hexadecimal.
bool is_binary(const std::string& name) { return name.ends_with(".model"); }

std::string from_hex(const std::string& digits) {
  std::string bytes;
  for (std::size_t i = 0; i + 1 < digits.size(); i += 2)
    bytes += static_cast<char>(std::strtol(digits.substr(i, 2).c_str(), nullptr, 16));
  return bytes;
}

/// For a checkpoint of the first release, which has only the fields that decide the result. The
/// run's export has the rest, if it is there and of the same model.
SmallFiles recover_files(const Json& record, const checkpoint::Manifest& manifest,
                         const std::filesystem::path& folder) {
  Json config = record.at("model");
  config.erase("first_weights");
  const std::filesystem::path exported = folder / "../../model";
  if (is_there(exported / kConfigFile)) {
    const ConfigFile file = read_config(exported / kConfigFile);
    Json fields = Json::parse(file.deciding_fields);
    const Json own = fields;
    fields.update(config);
    if (fields == own) {
      SmallFiles files = read_companions(exported);
      files[kConfigFile] = file.text;
      return files;
    }
  }
  const auto has = [&](const char* name) { return manifest.parameters.contains(name); };
  config["tie_word_embeddings"] = !has(kHeadWeight);
  if (config.at("model_type") != "gpt2") {
    config["attention_bias"] = has("model.layers.0.self_attn.o_proj.bias");
    config["mlp_bias"] = has("model.layers.0.mlp.up_proj.bias");
    config["max_position_embeddings"] =
        std::max<Index>(2048, record.at("settings").at("--seq-len"));
  }
  return {{kConfigFile, config.dump()}};
}

SmallFiles files_of(const checkpoint::Manifest& manifest, const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / checkpoint::kExtraFile;
  const std::string extra = read_small_file(path);
  require(hash_of(extra) == manifest.extra_checksum, "{} does not match its checksum",
          path.string());
  const std::string foreign =
      fmt::format("{} was not written by lockstep train, and does not say what model it is of",
                  folder.string());
  require(extra.starts_with('{'), "{}", foreign);
  try {
    const Json record = parse_json_object(extra, path, {Index{1} << 30, 1 << 22});
    if (!record.contains("files")) return recover_files(record, manifest, folder);
    SmallFiles files = record["files"];
    require(files.contains(kConfigFile), "{}", foreign);
    for (auto& [name, bytes] : files) {
      if (is_binary(name)) bytes = from_hex(bytes);
    }
    return files;
  } catch (const Json::exception&) {
    throw InputError(foreign);
  }
}

}  // namespace

bool is_checkpoint(const std::filesystem::path& folder) {
  return is_there(folder / checkpoint::kManifestFile) && !is_there(folder / kConfigFile);
}

std::string files_for_record(const SmallFiles& files) {
  // Far above any real tokenizer, and such that `extra` keeps to its limit whatever the bytes are.
  constexpr std::size_t kMostBytes = std::size_t{128} << 20;
  std::size_t total = 0;
  for (const auto& entry : files) total += entry.second.size();
  Json members = Json::object();
  for (const auto& [name, bytes] : files) {
    if (total > kMostBytes && is_companion(name)) continue;
    members[name] = is_binary(name)
                        ? fmt::format("{:02x}", fmt::join(std::as_bytes(std::span(bytes)), ""))
                        : bytes;
  }
  return fmt::format("\n \"files\": {},", to_text(members));
}

ModelFiles open_checkpoint_model(const std::string& folder) {
  const std::filesystem::path path = folder;
  const std::filesystem::path listing = path / checkpoint::kManifestFile;
  checkpoint::Manifest manifest;
  try {
    manifest = checkpoint::parse_manifest(read_small_file(listing), listing);
  } catch (const CheckpointError& error) {
    throw InputError(error.what());
  }
  SmallFiles files = files_of(manifest, path);
  ModelFiles model{folder, parse_config(files[kConfigFile], path / checkpoint::kExtraFile)};

  std::vector<std::filesystem::path> state_files;
  state_files.reserve(manifest.files.size());
  for (const auto& file : manifest.files) state_files.push_back(path / file.name);
  WeightFiles masters(listing, state_files, std::string(kMasterPrefix));
  for (const auto& file : manifest.files) {
    for (const auto& [name, checksum] : file.checksums) {
      if (!name.starts_with(kMasterPrefix)) continue;
      const std::string tensor = name.substr(kMasterPrefix.size());
      require(masters.holders().contains(tensor), "{} has no {}", (path / file.name).string(),
              name);
      model.unverified.push_back(
          {masters.holder_of(tensor).path(), masters.entry_of(tensor).bytes, name, checksum});
    }
  }
  if (files.contains(kAdapterConfig)) {
    model.adapter.emplace(files, path, std::move(masters));
  } else {
    model.weights = std::move(masters);
  }
  std::erase_if(files, [](const auto& entry) { return !is_companion(entry.first); });
  model.companions = std::move(files);
  return model;
}

}  // namespace lockstep
