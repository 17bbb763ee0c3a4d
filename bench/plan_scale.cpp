// Times what rank 0 plans, with no device and no other rank, for a model under ZeRO-3 on GPUs.
//
//   plan_scale CONFIG RANKS

#include <fmt/format.h>

#include <cstdio>
#include <span>

#include "checkpoint/waves.hpp"
#include "checkpoint/weight_export.hpp"
#include "core/host.hpp"
#include "core/stopwatch.hpp"
#include "optim/verify/check_sample.hpp"
#include "study/prediction.hpp"

namespace lockstep {
namespace {

Index parcels_of(const ParamLayout& layout, const std::vector<checkpoint::FilePlan>& files) {
  const std::vector<int> writers = checkpoint::share_out(files, layout.all_ranks());
  checkpoint::WavePlanner planner(layout, 0, std::ssize(files));
  for (Index number = 0; number < std::ssize(files); ++number) {
    for (const checkpoint::Item& item : files[number].items)
      planner.add(item, false, number, writers[number]);
  }
  Index parcels = 0;
  for (const auto& [number, wave] : planner.waves())
    parcels += std::ssize(wave.own) + std::ssize(wave.for_others);
  return parcels;
}

void plan(std::span<char*> arguments) {
  require(arguments.size() == 3, "usage: plan_scale CONFIG RANKS");
  const Stopwatch clock;
  const ModelSource source(arguments[1]);
  const int ranks = std::stoi(arguments[2]);
  TrainSettings settings;
  settings.dtype = DType::bf16;
  settings.zero = 3;
  settings.global_batch = ranks;
  const Options options = shape_step(settings, source.config(), ranks, gpu_work_sizes()).options;
  const ParamLayout layout = layout_of(settings, source, ranks, options, gpu_work_sizes());

  std::vector<Block> blocks;
  for (const Index bucket : layout.trained_buckets())
    layout.append_blocks(layout.shard(bucket, 0), blocks);
  const CheckSample sample(layout, options);
  const std::size_t pieces = sample.pieces(0).size();
  const std::vector<checkpoint::FilePlan> files = checkpoint::plan_files(layout);
  const Index saved = parcels_of(layout, files);
  const Index exported =
      parcels_of(layout, checkpoint::plan_export(layout, source.model().params.saved_order(),
                                                 settings.max_shard_size));
  fmt::print(
      "{} blocks; a check of {} elements in {} pieces; {} parcels for a checkpoint of {} files, "
      "and {} for the export\n{:.2f} s, {}\n",
      blocks.size(), sample.size(), pieces, saved, files.size(), exported, clock.seconds(),
      format_bytes(peak_resident_bytes()));
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) try {
  lockstep::plan({argv, static_cast<std::size_t>(argc)});
  return 0;
} catch (const std::exception& error) {
  static_cast<void>(std::fprintf(stderr, "plan_scale: %s\n", error.what()));
  return 1;
}
