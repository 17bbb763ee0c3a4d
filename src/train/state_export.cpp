#include "train/state_export.hpp"

#include <xxhash.h>

#include <memory>
#include <optional>

#include "core/error.hpp"
#include "io/safetensors.hpp"
#include "model/model_source.hpp"

namespace lockstep {

void export_model(const MpiWorld& world, const ShardedAdamW& optimizer, const TrainPlan& plan,
                  const std::filesystem::path& folder) {
  std::optional<SafetensorsWriter> weights;
  world.together([&] {
    if (!world.is_root()) return;
    std::filesystem::create_directory(draft_of(folder));
    write_new_file(draft_of(folder) / kConfigFile, plan.source.config_file().text);
    weights.emplace(draft_of(folder) / kWeightsFile, plan.source.model().params.specs());
  });
  for (ParamId id = 0; id < std::ssize(plan.parameters); ++id) {
    const std::vector<float> masters = optimizer.read(Quantity::master, id);
    world.together([&] {
      if (weights) weights->append(masters);
    });
  }
  world.together([&] {
    if (weights) publish(folder);
  });
}

std::string state_hash(const ShardedAdamW& optimizer, const TrainPlan& plan) {
  const std::unique_ptr<XXH3_state_t, XXH_errorcode (*)(XXH3_state_t*)> hasher(XXH3_createState(),
                                                                               XXH3_freeState);
  const auto check = [](XXH_errorcode status) {
    if (status != XXH_OK) throw Error("xxHash failed");
  };
  check(XXH3_128bits_reset(hasher.get()));
  for (ParamId id = 0; id < std::ssize(plan.parameters); ++id) {
    for (const Quantity quantity : {Quantity::master, Quantity::m, Quantity::v}) {
      const std::vector<float> values = optimizer.read(quantity, id);
      if (values.empty()) continue;
      check(XXH3_128bits_update(hasher.get(), values.data(), values.size() * sizeof(float)));
    }
  }
  const XXH128_hash_t hash = XXH3_128bits_digest(hasher.get());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

}  // namespace lockstep
