#include "train/state_export.hpp"

#include <algorithm>
#include <optional>

#include "comm/activity.hpp"
#include "core/hasher.hpp"
#include "io/input_file.hpp"
#include "io/safetensors.hpp"
#include "model/hf/model_source.hpp"

namespace lockstep {

void export_model(const HostGroup& world, const ShardedAdamW& optimizer, const TrainPlan& plan,
                  const std::filesystem::path& folder) {
  const SlowWork slow("the export");
  const ParamList& params = plan.source.model().params;
  const std::vector<ParamId> order = params.saved_order();
  std::optional<SafetensorsWriter> weights;
  world.run_and_sync_errors([&] {
    if (!world.is_root()) return;
    remove_path(draft_of(folder));
    make_folder(draft_of(folder));
    write_new_file(draft_of(folder) / kConfigFile, plan.source.config_file().text);
    for (const auto& [name, bytes] : plan.source.companions())
      write_new_file(draft_of(folder) / name, bytes);
    std::vector<ParamSpec> specs(order.size());
    std::ranges::transform(order, specs.begin(), [&](ParamId id) { return params.specs()[id]; });
    weights.emplace(draft_of(folder) / kWeightsFile, specs);
  });
  for (const ParamId id : order) {
    const std::vector<float> masters = optimizer.read(Quantity::master, id);
    world.run_and_sync_errors([&] {
      if (weights) weights->append(masters);
    });
  }
  world.run_and_sync_errors([&] {
    if (!weights) return;
    if (!std::filesystem::exists(folder)) return publish(folder);
    for (const char* name : {kConfigFile, kWeightsFile})
      rename_path(draft_of(folder) / name, folder / name);
    for (const auto& [name, bytes] : plan.source.companions()) {
      if (!is_there(folder / name)) rename_path(draft_of(folder) / name, folder / name);
    }
    remove_path(draft_of(folder));
  });
}

std::string state_hash(const ShardedAdamW& optimizer, const TrainPlan& plan) {
  const SlowWork slow("the export");
  Hasher hasher;
  for (const ParamId id : plan.source.model().params.saved_order()) {
    for (const std::string& name : optimizer.state_names(id)) {
      const std::vector<float> values = optimizer.read_state(name, id);
      hasher.add(values.data(), bytes_of<float>(std::ssize(values)));
    }
  }
  return hasher.finish();
}

}  // namespace lockstep
