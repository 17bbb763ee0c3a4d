#include "runtime/gpu_choice.hpp"

#include <algorithm>
#include <iterator>
#include <sstream>
#include <vector>

#include "kernels/cuda/cuda_backend.hpp"
#include "runtime/gpu_placement.hpp"

namespace lockstep {
namespace {

std::vector<VisibleGpus> share(const HostGroup& world, const VisibleGpus& own) {
  std::string words;
  for (const std::string& gpu : own) words += gpu + ' ';
  std::vector<VisibleGpus> ranks;
  for (const std::string& text : world.all_gather(words)) {
    std::istringstream stream(text);
    ranks.emplace_back(std::istream_iterator<std::string>(stream),
                       std::istream_iterator<std::string>());
  }
  return ranks;
}

}  // namespace

DeviceChoice wanted_device(const WorldOptions& options) {
  if (!options.context) return options.device;
  return options.context->gpu() ? DeviceChoice::cuda : DeviceChoice::cpu;
}

GpuChoice choose_gpu(const HostGroup& world, const WorldOptions& options) {
  const DeviceChoice device = wanted_device(options);
  if (device == DeviceChoice::cpu) return {};
  const int given = options.context ? options.context->gpu().value_or(0) : 0;
  const cuda::GpuSurvey survey = world.run_and_sync_errors(cuda::survey_gpus);
  const std::vector<VisibleGpus> ranks =
      share(world, options.context ? VisibleGpus{survey.gpus[given]} : survey.gpus);
  if (device == DeviceChoice::automatic && std::ranges::all_of(ranks, &VisibleGpus::empty)) {
    return {.ordinal = std::nullopt, .shared = false, .obstacle = survey.obstacle};
  }

  world.run_and_sync_errors([&] {
    if (!survey.gpus.empty()) return;
    require<DeviceError>(device == DeviceChoice::automatic, "`device` cuda: {}", survey.obstacle);
    reject<DeviceError>("only some ranks have a GPU; give all one, or choose `device` cpu: {}",
                        survey.obstacle);
  });
  const GpuPlan plan = plan_gpus(ranks);
  if (!plan.sharing.empty() && !options.share_gpu) {
    throw DeviceError(
        plan.sharing +
            "; start one rank per GPU, choose `device` cpu, or for a test set `share_gpu`",
        Reach::all_ranks);
  }
  return {.ordinal = options.context ? given : plan.ordinals[world.rank()],
          .shared = !plan.sharing.empty(),
          .obstacle = {}};
}

}  // namespace lockstep
