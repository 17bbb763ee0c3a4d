#include "checkpoint/weight_export.hpp"

#include "checkpoint/tensor_writer.hpp"
#include "comm/activity.hpp"
#include "core/error.hpp"
#include "io/json.hpp"
#include "io/weight_files.hpp"

namespace lockstep::checkpoint {
namespace {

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

}  // namespace

std::vector<FilePlan> plan_export(const ParamLayout& layout, std::span<const ParamId> order,
                                  Index shard_bytes) {
  std::vector<FilePlan> files(1);
  for (const ParamId id : order) {
    const NamedState master = state_of(layout, id).front();
    const Item item{master, {layout.tensors()[id].name, master.dtype, layout.tensors()[id].shape}};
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

void export_weights(const StateView& view, const std::filesystem::path& folder,
                    std::span<const ParamId> order, Index shard_bytes) {
  const HostGroup& world = view.context().world;
  const SlowWork slow("the export");
  const std::vector<FilePlan> files = plan_export(view.layout(), order, shard_bytes);
  write_tensors(view, files, folder);
  world.run_and_sync_errors([&] {
    if (world.is_root() && files.size() > 1)
      write_new_file(folder / kWeightsIndex, index_of(files));
  });
}

}  // namespace lockstep::checkpoint
