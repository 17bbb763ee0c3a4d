#include "train/gpu_choice.hpp"

#include <algorithm>
#include <iterator>
#include <sstream>
#include <vector>

#include "cuda/gpu_platform.hpp"

namespace lockstep {
namespace {

std::vector<VisibleGpus> share(const World& world, const VisibleGpus& own) {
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

GpuChoice choose_gpu(const World& world, DeviceChoice device, bool may_share) {
  if (device == DeviceChoice::cpu) return {};
  const cuda::GpuSurvey survey = world.together(cuda::survey_gpus);
  const std::vector<VisibleGpus> ranks = share(world, survey.gpus);
  if (device == DeviceChoice::automatic && std::ranges::all_of(ranks, &VisibleGpus::empty)) {
    return {.ordinal = std::nullopt, .shared = false, .obstacle = survey.obstacle};
  }

  world.together([&] {
    if (!survey.gpus.empty()) return;
    require(device == DeviceChoice::automatic, "--device cuda: {}", survey.obstacle);
    reject("--device auto: only some ranks have a GPU; give all one, or say --device cpu: {}",
           survey.obstacle);
  });
  const GpuPlan plan = plan_gpus(ranks);
  if (!plan.sharing.empty() && !may_share) {
    throw InputError(
        plan.sharing + "; start one rank per GPU, say --device cpu, or for a test say --share-gpu",
        Reach::all_ranks);
  }
  return {.ordinal = plan.ordinals[world.rank()], .shared = !plan.sharing.empty(), .obstacle = {}};
}

}  // namespace lockstep
