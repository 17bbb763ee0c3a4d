#include "train/state_export.hpp"

#include <limits>
#include <utility>

#include "train/model_export.hpp"
#include "train/run_folder.hpp"

namespace lockstep {

void export_model(const HostGroup& world, const ShardedAdamW& optimizer, const TrainPlan& plan) {
  const Index shard_bytes = plan.settings.max_shard_size;
  const std::vector<ParamId> order = plan.source.model().params.saved_order();
  const std::filesystem::path model = RunFolder::model_folder(plan.settings.out);
  if (!plan.source.config().lora.is_on()) {
    return write_export(world, model, plan.exported.of_model(), [&](const auto& draft) {
      optimizer.export_weights(draft, order, shard_bytes);
    });
  }

  const std::filesystem::path adapter = RunFolder::adapter_folder(plan.settings.out);
  write_export(world, adapter, plan.exported.of_adapter(), [&](const auto& draft) {
    optimizer.export_weights(draft, order, std::numeric_limits<Index>::max());
  });
  // From the base's files, which are exact whatever --dtype it was held in.
  const ModelSource merged = world.run_and_sync_errors([&] {
    ModelFiles files = plan.source.files();
    files.adapter = Adapter::in_folder(adapter);
    return ModelSource(std::move(files));
  });
  write_export(world, model, plan.exported.of_model(), [&](const auto& draft) {
    write_weights_of(world, merged, draft, DType::fp32, shard_bytes);
  });
}

std::string state_hash(const ShardedAdamW& optimizer, const TrainPlan& plan) {
  return optimizer.state_hash(plan.source.model().params.saved_order());
}

}  // namespace lockstep
