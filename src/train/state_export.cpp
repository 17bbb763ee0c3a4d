#include "train/state_export.hpp"

#include <optional>

#include "comm/activity.hpp"
#include "core/hasher.hpp"
#include "io/input_file.hpp"
#include "io/safetensors.hpp"
#include "model/model_source.hpp"

namespace lockstep {

void export_model(const MpiWorld& world, const ShardedAdamW& optimizer, const TrainPlan& plan,
                  const std::filesystem::path& folder) {
  const SlowWork slow("the export");
  std::optional<SafetensorsWriter> weights;
  world.together([&] {
    if (!world.is_root()) return;
    remove_path(draft_of(folder));
    make_folder(draft_of(folder));
    write_new_file(draft_of(folder) / kConfigFile, plan.source.config_file().text);
    for (const auto& [name, bytes] : plan.source.companions())
      write_new_file(draft_of(folder) / name, bytes);
    weights.emplace(draft_of(folder) / kWeightsFile, plan.source.model().params.specs());
  });
  for (ParamId id = 0; id < std::ssize(plan.parameters); ++id) {
    const std::vector<float> masters = optimizer.read(Quantity::master, id);
    world.together([&] {
      if (weights) weights->append(masters);
    });
  }
  world.together([&] {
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
  for (ParamId id = 0; id < std::ssize(plan.parameters); ++id) {
    for (const Quantity quantity : {Quantity::master, Quantity::m, Quantity::v}) {
      const std::vector<float> values = optimizer.read(quantity, id);
      hasher.add(values.data(), bytes_of<float>(std::ssize(values)));
    }
  }
  return hasher.finish();
}

}  // namespace lockstep
