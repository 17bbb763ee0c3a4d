#include "train/state_export.hpp"

#include <set>

#include "comm/activity.hpp"
#include "io/input_file.hpp"
#include "io/new_file.hpp"
#include "model/hf/model_source.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

std::set<fs::path> weight_shards_in(const fs::path& folder) {
  std::set<fs::path> names;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename().string();
    if (name.starts_with("model-") && name.find("-of-") != std::string::npos &&
        name.ends_with(".safetensors"))
      names.insert(name);
  }
  return names;
}

/// What else the user has put in the folder stays. At no moment does it load as a mix of two
/// exports.
void replace_export(const fs::path& folder, const TrainPlan& plan) {
  const fs::path draft = draft_of(folder);
  const bool is_sharded = is_there(draft / kWeightsIndex);
  rename_path(draft / kConfigFile, folder / kConfigFile);
  if (!is_sharded) rename_path(draft / kWeightsFile, folder / kWeightsFile);
  remove_path(folder / kWeightsIndex);
  for (const fs::path& name : weight_shards_in(folder)) remove_path(folder / name);
  if (is_sharded) {
    for (const fs::path& name : weight_shards_in(draft)) rename_path(draft / name, folder / name);
    rename_path(draft / kWeightsIndex, folder / kWeightsIndex);
    remove_path(folder / kWeightsFile);  // `transformers` would take it in place of the shards.
  }
  for (const auto& [name, bytes] : plan.source.companions()) {
    if (!is_there(folder / name)) rename_path(draft / name, folder / name);
  }
  remove_path(draft);
}

}  // namespace

void export_model(const HostGroup& world, const ShardedAdamW& optimizer, const TrainPlan& plan,
                  const fs::path& folder) {
  const SlowWork slow("the export");
  world.run_and_sync_errors([&] {
    if (!world.is_root()) return;
    remove_path(draft_of(folder));
    make_folder(draft_of(folder));
    write_new_file(draft_of(folder) / kConfigFile, plan.source.config_file().text);
    for (const auto& [name, bytes] : plan.source.companions())
      write_new_file(draft_of(folder) / name, bytes);
  });
  optimizer.export_weights(draft_of(folder), plan.source.model().params.saved_order(),
                           plan.settings.max_shard_size);
  world.run_and_sync_errors([&] {
    if (world.is_root()) fs::exists(folder) ? replace_export(folder, plan) : publish(folder);
  });
}

std::string state_hash(const ShardedAdamW& optimizer, const TrainPlan& plan) {
  return optimizer.state_hash(plan.source.model().params.saved_order());
}

}  // namespace lockstep
