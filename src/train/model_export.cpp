#include "train/model_export.hpp"

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "checkpoint/shared_folder.hpp"
#include "checkpoint/weight_export.hpp"
#include "comm/activity.hpp"
#include "core/error.hpp"
#include "io/input_file.hpp"
#include "io/new_file.hpp"
#include "kernels/cpu/kernels.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

void finish_export(const fs::path& folder, const SmallFiles& files) {
  const fs::path draft = draft_of(folder);
  const bool is_adapter = files.contains(kAdapterConfig);
  if (is_adapter) rename_path(draft / kWeightsFile, draft / kAdapterWeights);
  if (!fs::exists(folder)) return publish(folder);
  for (const auto& [name, bytes] : files) {
    if (!is_companion(name) || !is_there(folder / name)) rename_path(draft / name, folder / name);
  }
  is_adapter ? rename_path(draft / kAdapterWeights, folder / kAdapterWeights)
             : checkpoint::replace_weights(draft, folder);
  remove_path(draft);
}

void write_tensor(const ModelSource& source, ParamId id, DType dtype, NewFile& file) {
  constexpr Index kAtOnce = Index{1} << 22;
  constexpr float kBeyondFp16 = 65520;
  const ParamSpec& spec = source.model().params.specs()[id];
  std::vector<float> values;
  std::string bytes;
  for (Index index = 0; index < ceil_div(spec.size(), kAtOnce); ++index) {
    const Range part = piece_of({0, spec.size()}, kAtOnce, index);
    values.resize(part.size());
    bytes.resize(part.size() * size_of(dtype));
    source.fill(id, part.begin, values, Random(0));
    require(
        dtype != DType::fp16 ||
            std::ranges::all_of(values, [](float value) { return std::abs(value) < kBeyondFp16; }),
        "--dtype: {} has values that fp16 cannot hold; take bf16", spec.name);
    cpu::convert(flat_view(values.data(), DType::fp32, part.size()),
                 flat_view(bytes.data(), dtype, part.size()), 1);
    file.write(bytes);
    file.start_sync();
    note_progress();
  }
}

}  // namespace

void write_export(const HostGroup& world, const fs::path& folder, const SmallFiles& files,
                  const std::function<void(const fs::path&)>& write_weights) {
  const SlowWork slow("the export");
  const fs::path draft = draft_of(folder);
  world.run_and_sync_errors([&] {
    if (world.is_root()) remove_path(draft);
  });
  checkpoint::make_shared_folder(world, draft);
  try {
    world.run_and_sync_errors([&] {
      if (!world.is_root()) return;
      for (const auto& [name, bytes] : files) write_new_file(draft / name, bytes);
    });
    write_weights(draft);
  } catch (const Error& error) {
    std::error_code ignored;  // The next export removes what is left.
    if (world.is_root() && error.reach() == Reach::all_ranks) remove_all(draft, ignored);
    throw;
  }
  world.run_and_sync_errors([&] {
    if (world.is_root()) finish_export(folder, files);
  });
}

void write_weights_of(const HostGroup& world, const ModelSource& source, const fs::path& folder,
                      DType dtype, Index shard_bytes) {
  std::vector<checkpoint::Item> items;
  for (const ParamId id : source.model().params.saved_order()) {
    const ParamSpec& spec = source.model().params.specs()[id];
    items.push_back({{{}, id, 0}, {spec.name, dtype, spec.shape}});
  }
  const std::vector<checkpoint::FilePlan> files = checkpoint::cut_into_shards(items, shard_bytes);
  const std::vector<int> writers = checkpoint::share_out(files, world.size());
  world.run_and_sync_errors([&] {
    for (std::size_t number = 0; number < files.size(); ++number) {
      if (writers[number] != world.rank()) continue;
      NewFile file(folder / files[number].name);
      file.write(files[number].header);
      for (const checkpoint::Item& item : files[number].items)
        write_tensor(source, item.state.id, dtype, file);
      file.sync();
    }
    if (world.is_root() && files.size() > 1)
      write_new_file(folder / kWeightsIndex, checkpoint::index_of(files));
  });
}

}  // namespace lockstep
