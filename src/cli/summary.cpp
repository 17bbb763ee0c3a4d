#include "cli/summary.hpp"

#include <algorithm>

#include "cli/shared_options.hpp"
#include "core/host.hpp"
#include "io/json.hpp"
#include "optim/option_checks.hpp"
#include "train/state_export.hpp"

namespace lockstep {
namespace {

using Object = nlohmann::ordered_json;

}  // namespace

Object settings_of(const TrainPlan& plan) {
  const TrainSettings& settings = plan.settings;
  return {{"data", settings.data},
          {"val_data", settings.val_data},
          {"data_format", spelling_of(settings.data_format, kRawFormats)},
          {"val_fraction", settings.val_data.empty() ? settings.val_fraction : 0},
          {"model", settings.model},
          {"steps", settings.steps},
          {"seq_len", plan.training.seq_len()},
          {"global_batch", settings.global_batch},
          {"micro_batch", plan.micro_batch},
          {"recompute", settings.recompute},
          {"seed", settings.seed},
          {"no_shuffle", settings.no_shuffle},
          {"lr", settings.lr},
          {"min_lr", min_lr_of(settings)},
          {"warmup", settings.warmup},
          {"schedule", spelling_of(settings.schedule, kSchedules)},
          {"beta1", settings.beta1},
          {"beta2", settings.beta2},
          {"eps", settings.eps},
          {"weight_decay", settings.weight_decay},
          {"clip", settings.clip},
          {"dtype", spelling_of(settings.dtype, kDTypes)},
          {"grad_dtype", spelling_of(settings.grad_dtype, kDTypes)},
          {"loss_scale", first_scale(plan.options.loss_scaling)},
          {"max_skips", settings.max_skips},
          {"reduce", spelling_of(settings.reduce, kReductions)},
          {"zero", settings.zero ? 1 : 0},
          {"bucket_size", plan.options.bucket_size.value_or(0)},
          {"no_overlap", settings.no_overlap},
          {"check_every", plan.options.check_every.value_or(0)},
          {"eval_every", settings.eval_every},
          {"compare_every", settings.compare_every},
          {"checkpoint_every", settings.checkpoint_every}};
}

Object versions() {
  return {{"lockstep", LOCKSTEP_VERSION}, {"compiler", __VERSION__}, {"mpi", mpi_library()}};
}

Object hardware_of(const Runtime& runtime) {
  Object ranks = Object::array();
  for (const RankInfo& rank : runtime.ranks()) {
    ranks.push_back({{"host", rank.host},
                     {"device", rank.device},
                     {"processor", rank.processor},
                     {"kernels", rank.kernels},
                     {"threads", rank.threads}});
  }
  return ranks;
}

std::string summarize(const Runtime& runtime, const TrainPlan& plan, const ShardedAdamW& optimizer,
                      const RunTotals& totals, std::string_view stopped_by) {
  const std::string hash = state_hash(optimizer, plan);
  const Diagnostics diagnostics = optimizer.diagnostics();
  const Index peak = std::ranges::max(runtime.world().all_gather(peak_resident_bytes()));
  const Object summary = {{"ranks", runtime.world().size()},
                          {"steps", totals.steps},
                          {"stopped_by", stopped_by.empty() ? Object() : Object(stopped_by)},
                          {"skipped_steps", totals.skipped_steps},
                          {"val_loss", totals.val_loss ? Object(*totals.val_loss) : Object()},
                          {"reference_checks", totals.reference_checks},
                          {"parameters", plan.source.parameter_count()},
                          {"state_bytes_per_rank", diagnostics.state_bytes},
                          {"staging_bytes_per_rank", diagnostics.staging_bytes},
                          {"peak_rss_bytes", peak},
                          {"state_hash", hash},
                          {"seconds", totals.seconds},
                          {"transport", diagnostics.transport},
                          {"oversubscribed", runtime.is_oversubscribed()},
                          {"tf32", runtime.uses_tf32()},
                          {"settings", settings_of(plan)},
                          {"versions", versions()},
                          {"hardware", hardware_of(runtime)}};
  return to_text(summary, 2);
}

}  // namespace lockstep
