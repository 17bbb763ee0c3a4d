#include "checkpoint/weight_export.hpp"

#include <set>

#include "checkpoint/shared_folder.hpp"
#include "checkpoint/tensor_writer.hpp"
#include "comm/activity.hpp"
#include "core/error.hpp"
#include "io/input_file.hpp"
#include "io/json.hpp"
#include "io/new_file.hpp"
#include "io/weight_files.hpp"

namespace lockstep::checkpoint {
namespace {

std::set<std::filesystem::path> weight_shards_in(const std::filesystem::path& folder) {
  std::set<std::filesystem::path> names;
  for (const std::filesystem::directory_entry& entry :
       std::filesystem::directory_iterator(folder)) {
    const std::string name = entry.path().filename().string();
    if (name.starts_with("model-") && name.find("-of-") != std::string::npos &&
        name.ends_with(".safetensors"))
      names.insert(name);
  }
  return names;
}

}  // namespace

std::string index_of(const std::vector<FilePlan>& files) {
  Json weight_map = Json::object();
  Index bytes = 0;
  for (const FilePlan& file : files) {
    for (const Item& item : file.items) {
      weight_map[item.heading.name] = file.name;
      bytes += item.bytes();
    }
  }
  return to_text(Json{{"metadata", {{"total_size", bytes}}}, {"weight_map", weight_map}}, 2);
}

std::vector<FilePlan> plan_export(const ParamLayout& layout, std::span<const ParamId> order,
                                  Index shard_bytes) {
  std::vector<Item> items;
  for (const ParamId id : order) {
    const NamedState master = state_of(layout, id).front();
    items.push_back(
        {master, {layout.tensors()[id].name, master.dtype, layout.tensors()[id].shape}});
  }
  return cut_into_shards(items, shard_bytes);
}

std::vector<FilePlan> cut_into_shards(const std::vector<Item>& items, Index shard_bytes) {
  std::vector<FilePlan> files(1);
  for (const Item& item : items) {
    if (files.back().bytes > 0 && files.back().bytes + item.bytes() > shard_bytes)
      files.emplace_back();
    files.back().items.push_back(item);
    files.back().bytes += item.bytes();
  }
  for (std::size_t number = 1; FilePlan& file : files) {
    file.name = files.size() == 1
                    ? kWeightsFile
                    : fmt::format("model-{:05}-of-{:05}.safetensors", number++, files.size());
    add_header(file);
  }
  return files;
}

void replace_weights(const std::filesystem::path& draft, const std::filesystem::path& folder) {
  const bool is_sharded = is_there(draft / kWeightsIndex);
  if (!is_sharded) rename_path(draft / kWeightsFile, folder / kWeightsFile);
  remove_path(folder / kWeightsIndex);
  for (const auto& name : weight_shards_in(folder)) remove_path(folder / name);
  if (is_sharded) {
    for (const auto& name : weight_shards_in(draft)) rename_path(draft / name, folder / name);
    rename_path(draft / kWeightsIndex, folder / kWeightsIndex);
    remove_path(folder / kWeightsFile);  // `transformers` would take it in place of the shards.
  }
}

void export_weights(const StateView& view, const std::filesystem::path& folder,
                    std::span<const ParamId> order, Index shard_bytes) {
  const HostGroup& world = view.context().world;
  const SlowWork slow("the export");
  const std::vector<FilePlan> files = plan_export(view.layout(), order, shard_bytes);
  const std::filesystem::path draft = draft_of(folder / "weights");
  make_shared_folder(world, folder);
  world.run_and_sync_errors([&] {
    if (!world.is_root()) return;
    remove_path(draft);
    make_folder(draft);
  });
  TensorWriter(view, files).write(world, draft);
  world.run_and_sync_errors([&] {
    if (!world.is_root()) return;
    if (files.size() > 1) write_new_file(draft / kWeightsIndex, index_of(files));
    replace_weights(draft, folder);
    remove_path(draft);
  });
}

}  // namespace lockstep::checkpoint
