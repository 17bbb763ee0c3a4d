#include "train/model_lookup.hpp"

#include <utility>

#include "checkpoint/verify.hpp"
#include "comm/activity.hpp"
#include "core/error.hpp"
#include "core/hasher.hpp"
#include "io/hub_cache.hpp"
#include "io/input_file.hpp"
#include "io/vocabulary_hash.hpp"
#include "train/checkpoint_model.hpp"

namespace lockstep {
namespace {

/// An adapter comes without its base.
ModelFiles open_alone(const std::string& name) {
  const std::filesystem::path folder =
      preset_named(name) ? std::filesystem::path() : folder_or_snapshot(name);
  if (folder.empty() || is_there(folder / kConfigFile)) return open_model_files(name);
  if (is_checkpoint(folder)) return open_checkpoint_model(name);
  if (is_there(folder / kAdapterConfig))
    return {name, {}, {}, read_companions(folder), Adapter::in_folder(folder)};
  require(!is_there(folder / "checkpoints"),
          "{} is a run's folder; give its model/, or one of its checkpoints/", name);
  return open_model_files(name);
}

/// A path as it will still be found from another folder.
std::string lasting_name(const std::string& name) {
  return is_there(name) ? std::filesystem::absolute(name).lexically_normal().string() : name;
}

void add_base(ModelFiles& files, Adapter& adapter, const std::string& given) {
  if (!given.empty()) adapter.base.name = given;
  const std::string& name = adapter.base.name;
  require(!name.empty(), "{} names no base model; give --base", files.name);
  ModelFiles base = for_option(fmt::format("the base of {}, which --base can name", files.name),
                               [&] { return open_alone(name); });
  require(base.weights && !base.adapter, "the base of {} is {}, which has no weights of its own",
          files.name, name);
  if (files.config.text.empty()) files.config = std::move(base.config);
  files.weights = std::move(base.weights);
  if (has_tokenizer(base.companions)) files.tokenizer_owner = name;
  files.companions.merge(base.companions);
  files.unverified.insert(files.unverified.end(), base.unverified.begin(), base.unverified.end());
}

void add_tokenizer(ModelFiles& files, const std::string& name) {
  require(!has_tokenizer(files.companions), "{} has a tokenizer of its own", files.name);
  SmallFiles tokenizer = read_tokenizer(name);
  vocabulary_hash(tokenizer[kTokenizerFile], name);  // So that it is known to be one.
  files.companions.merge(tokenizer);
  files.tokenizer_owner = name;
}

/// Collective. The checksums of all, end to end.
std::string checksums_of(const HostGroup& world, const std::vector<StoredBytes>& tensors) {
  world.require_agreement({fmt::format("a --model with {} tensors to verify", tensors.size())});
  const std::vector<std::string> by_rank = world.all_gather(world.run_and_sync_errors([&] {
    std::string own;
    for (std::size_t i = world.rank(); i < tensors.size(); i += world.size()) {
      const StoredBytes& stored = tensors[i];
      const std::string checksum = checkpoint::checksum_in(InputFile(stored.file), stored.bytes);
      require(stored.checksum.empty() || checksum == stored.checksum,
              "--model: {}: {} does not match its checksum", stored.file.string(), stored.tensor);
      own += checksum;
    }
    return own;
  }));
  std::string all;
  for (std::size_t i = 0; i < tensors.size(); ++i)
    all += by_rank[i % world.size()].substr(i / world.size() * Hasher::kDigits, Hasher::kDigits);
  return all;
}

}  // namespace

ModelSource inspect_model(const ModelRequest& request) {
  ModelFiles files = for_option("--model", [&] {
    ModelFiles opened = open_alone(request.name);
    if (opened.adapter) add_base(opened, *opened.adapter, request.base);
    return opened;
  });
  require(request.base.empty() || files.adapter, "--base is for an adapter, and {} is none",
          request.name);
  if (request.size.is_given()) {
    require(!files.weights,
            "--width, --layers and --heads are for a fresh model, and {} has weights",
            request.name);
    files.config = resized(files.config, request.size);
  }
  if (!request.tokenizer.empty())
    for_option("--tokenizer", [&] { add_tokenizer(files, request.tokenizer); });
  try {
    return ModelSource(std::move(files), request.tuning);
  } catch (const OptionError&) {
    throw;
  } catch (const InputError& error) {
    reject("--model: {}", error.what());
  }
}

VerifiedModel open_model(const HostGroup& world, const ModelRequest& request) {
  const SlowWork slow("the opening of the model");
  ModelSource source = world.run_and_sync_errors([&] { return inspect_model(request); });
  checksums_of(world, source.files().unverified);

  const std::optional<Adapter>& adapter = source.files().adapter;
  const BaseModel stored = adapter ? adapter->base : BaseModel{request.name};
  const bool is_base = source.config().lora.is_on() || !stored.hash.empty();
  const std::string checksums =
      checksums_of(world, is_base ? source.stored_weights() : std::vector<StoredBytes>());
  const BaseModel base{lasting_name(stored.name), is_base ? hash_of(checksums) : ""};
  world.run_and_sync_errors([&] {
    require(
        stored.hash.empty() || stored.hash == base.hash,
        "--model: {} was trained on other weights than {} now has; give --base for the right ones",
        request.name, stored.name);
  });
  return {std::move(source), base};
}

VerifiedModel open_trained_model(const HostGroup& world, const ModelRequest& request) {
  VerifiedModel model = open_model(world, request);
  world.run_and_sync_errors([&] {
    require(model.source.has_weights(),
            "--model: {} has no weights; give a folder, such as a run's model/", request.name);
  });
  return model;
}

}  // namespace lockstep
