#include "checkpoint/catalog.hpp"

#include <tuple>

#include "core/error.hpp"
#include "io/json.hpp"

namespace lockstep::checkpoint {

std::vector<Item> items_of(const ParamLayout& layout) {
  std::vector<Item> items;
  for (ParamId id = 0; id < layout.tensor_count(); ++id) {
    const TensorPlan& tensor = layout.tensors()[id];
    if (!tensor.saved) continue;
    for (const NamedState& state : state_of(layout, id))
      items.push_back(
          {state, {fmt::format("{}/{}", state.name, tensor.name), state.dtype, tensor.shape}});
  }
  return items;
}

void add_header(FilePlan& file) {
  std::vector<TensorHeading> headings(file.items.size());
  std::ranges::transform(file.items, headings.begin(), &Item::heading);
  file.header = safetensors_header(headings);
  file.bytes += std::ssize(file.header);
}

std::vector<FilePlan> plan_files(const ParamLayout& layout) {
  // Enough files to keep a host's ranks busy, and more for a model that needs many hosts.
  constexpr Index kFiles = 16;
  constexpr Index kSmallest = Index{64} << 10;
  constexpr Index kLargest = Index{1} << 30;
  for (const TensorPlan& tensor : layout.tensors()) {
    require<TensorError>(Json::parse(to_text(Json(tensor.name))) == tensor.name,
                         "a checkpoint needs names in UTF-8, and {} is not", tensor.name);
  }
  const std::vector<Item> items = items_of(layout);
  Index total = 0;
  for (const Item& item : items) total += item.bytes();
  const Index full = std::clamp(total / kFiles, kSmallest, kLargest);

  std::vector<FilePlan> files;
  for (const Item& item : items) {
    if (files.empty() || files.back().bytes >= full)
      files.push_back({fmt::format("state-{:05}.safetensors", files.size()), {}});
    files.back().items.push_back(item);
    files.back().bytes += item.bytes();
  }
  for (FilePlan& file : files) {
    // The widest first, so that each is aligned for a reader that maps the file.
    std::ranges::sort(file.items, {}, [](const Item& item) {
      return std::tuple(-size_of(item.heading.dtype), item.state.id, item.state.index);
    });
    add_header(file);
  }
  return files;
}

}  // namespace lockstep::checkpoint
