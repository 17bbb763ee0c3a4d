#include "checkpoint/verify.hpp"

#include <optional>
#include <set>

#include "checkpoint/catalog.hpp"
#include "comm/activity.hpp"
#include "core/error.hpp"
#include "core/hasher.hpp"
#include "io/input_file.hpp"

namespace lockstep::checkpoint {
namespace {

using Path = std::filesystem::path;

/// A file that is not as it should be makes a checkpoint damaged. One that is out of reach does
/// not.
template <class Work>
auto on_damage(const Work& work) {
  try {
    return work();
  } catch (const AccessError& error) {
    throw Error(error.what());
  } catch (const InputError& error) {
    throw CheckpointError(error.what());
  }
}

std::string read_whole(const Path& path) {
  const InputFile file(path);
  require(file.size() <= Index{kLongestExtra}, "{} is larger than 1 GiB", path.string());
  return file.read({0, file.size()});
}

void require_same_rules(const std::set<std::string>& stored, const ParamLayout& layout,
                        const Path& folder) {
  // Each rule by the first array of its state.
  const std::map<std::string_view, std::string_view> rules{{"m", "AdamW"}, {"momentum", "Muon"}};
  for (const TensorPlan& tensor : layout.tensors()) {
    if (tensor.format.frozen()) continue;
    for (const auto& [slot, rule] : rules) {
      require<StateError>(slot == tensor.format.rule->slots().front().name ||
                              !stored.contains(fmt::format("{}/{}", slot, tensor.name)),
                          "{} holds {}'s state for {}, which now takes {}; load_weights() starts "
                          "from the weights alone",
                          folder.string(), rule, tensor.name, tensor.format.rule->name());
    }
  }
}

void require_fit(const Manifest& manifest, const ParamLayout& layout, Wanted wanted,
                 const Path& folder) {
  const auto refuse = [&](const std::string& cause) {
    reject<StateError>("{} is of another model: {}", folder.string(), cause);
  };
  std::set<std::string> unused;
  for (const Manifest::File& file : manifest.files) {
    for (const auto& entry : file.checksums) unused.insert(entry.first);
  }
  for (const TensorPlan& tensor : layout.tensors()) {
    if (!tensor.saved) continue;
    const auto stored = manifest.parameters.find(tensor.name);
    if (stored == manifest.parameters.end()) refuse("it has no " + tensor.name);
    if (stored->second.shape != tensor.shape) {
      refuse(fmt::format("its {} has the shape {}, not {}", tensor.name,
                         format_shape(stored->second.shape), format_shape(tensor.shape)));
    }
  }
  if (wanted == Wanted::all_state) require_same_rules(unused, layout, folder);
  const char* cure =
      "; the parameters, which are frozen, and their update rules, such as AMSGrad, must be as "
      "they were";
  for (const Item& item : items_of(layout)) {
    if (wanted == Wanted::weights && !item.state.is_master()) continue;
    if (unused.erase(item.heading.name) == 0) refuse("it has no " + item.heading.name + cure);
  }
  if (wanted == Wanted::weights)
    std::erase_if(unused, [](const std::string& name) { return !name.starts_with("master/"); });
  if (!unused.empty()) refuse("it also has " + *unused.begin() + cure);
}

Entries verify_header(const InputFile& file, const Manifest::File& listed) {
  require(file.size() == listed.bytes, "{} has {} bytes, and should have {}", file.path().string(),
          file.size(), listed.bytes);
  require(checksum_in(file, {0, listed.header_bytes}) == listed.header_checksum,
          "{}: the header does not match its checksum", file.path().string());
  return SafetensorsReader(file.path()).entries();
}

void verify_tensors(const InputFile& file, const Entries& entries, const Manifest::File& listed,
                    const Manifest& manifest) {
  const std::string name = file.path().string();
  for (const auto& [tensor, checksum] : listed.checksums) {
    const auto entry = entries.find(tensor);
    const auto parameter = manifest.parameters.find(tensor.substr(tensor.find('/') + 1));
    require(entry != entries.end() && parameter != manifest.parameters.end(), "{} has no {}", name,
            tensor);
    const auto& [dtype_name, shape, bytes] = entry->second;
    const std::optional<DType> dtype = dtype_named(dtype_name);
    require(dtype && shape == parameter->second.shape &&
                bytes.size() == element_count(shape) * size_of(*dtype),
            "{}: {} has the wrong type or shape", name, tensor);
    require(checksum_in(file, bytes) == checksum, "{}: {} does not match its checksum", name,
            tensor);
  }
}

}  // namespace

std::string checksum_in(const InputFile& file, Range bytes) {
  Hasher hasher;
  std::vector<char> chunk(std::min(bytes.size(), kLongestRead));
  for (Index index = 0; index < ceil_div(bytes.size(), kLongestRead); ++index) {
    const Range part = piece_of(bytes, kLongestRead, index);
    file.read(part, chunk.data());
    hasher.add(chunk.data(), part.size());
    note_progress();
  }
  return hasher.finish();
}

Verified verify(const HostGroup& world, const Path& folder, const ParamLayout& layout,
                Wanted wanted, const std::function<bool(const Manifest::File&)>& is_needed) {
  const auto from_root = [&](const char* file) {
    return world.broadcast(world.run_and_sync_errors([&] {
      return on_damage([&] { return world.is_root() ? read_whole(folder / file) : std::string(); });
    }));
  };
  Verified verified;
  const Manifest& manifest = verified.manifest;
  const std::string text = from_root(kManifestFile);
  world.run_and_sync_errors([&] {
    verified.manifest = parse_manifest(text, folder / kManifestFile);
    require_fit(manifest, layout, wanted, folder);
  });
  verified.extra = from_root(kExtraFile);

  const std::vector<int> verifiers = share_out(manifest.files, world.size());
  const auto verify_files = [&] {
    require(hash_of(verified.extra) == manifest.extra_checksum, "{} does not match its checksum",
            (folder / kExtraFile).string());
    for (std::size_t number = 0; const Manifest::File& listed : manifest.files) {
      Entries& entries = verified.entries.emplace_back();
      const bool verifies = verifiers[number++] == world.rank();
      if (!verifies && !is_needed(listed)) continue;
      const InputFile file(folder / listed.name);
      entries = verify_header(file, listed);
      if (verifies) verify_tensors(file, entries, listed, manifest);
    }
  };
  world.run_and_sync_errors([&] { on_damage(verify_files); });
  return verified;
}

}  // namespace lockstep::checkpoint
