#include "train/state_export.hpp"

#include "checkpoint/weight_export.hpp"
#include "comm/activity.hpp"
#include "io/input_file.hpp"
#include "io/new_file.hpp"
#include "model/hf/model_source.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

/// What else the user has put in the folder stays.
void replace_export(const fs::path& folder, const TrainPlan& plan) {
  const fs::path draft = draft_of(folder);
  rename_path(draft / kConfigFile, folder / kConfigFile);
  checkpoint::replace_weights(draft, folder);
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
