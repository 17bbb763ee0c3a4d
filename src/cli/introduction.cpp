#include "cli/introduction.hpp"

#include <algorithm>

#include "cli/shared_options.hpp"
#include "cli/summary.hpp"
#include "core/host.hpp"

namespace lockstep {

void introduce(const Console& console, const Runtime& runtime, const TrainPlan& plan,
               const ShardedAdamW& optimizer) {
  constexpr Index kMostRows = 8;
  const TrainSettings& settings = plan.settings;
  console.line(fmt::format("model  {}: {} parameters in {}", settings.model,
                           with_commas(plan.source.parameter_count()), name_of(settings.dtype)));
  console.line(fmt::format("data   {} training and {} validation sequences of {} tokens",
                           with_commas(plan.training.count()),
                           with_commas(plan.validation ? plan.validation->count() : 0),
                           plan.training.seq_len()));
  console.line(fmt::format(
      "step   {} sequences, {} a micro-batch; reduce {}, ZeRO-{}, transport: {}",
      settings.global_batch, plan.micro_batch, spelling_of(settings.reduce, kReductions),
      spelling_of(settings.zero, kZeroStages), optimizer.diagnostics().transport));
  console.line("device " + runtime.device_choice());
  console.line("fast   " + describe_fast_paths(runtime, settings.dtype));
  if (runtime.on_gpu() && settings.dtype == DType::fp32)
    console.line("hint   a GPU trains many times as fast with --dtype bf16");

  const std::vector<RankInfo>& ranks = runtime.ranks();
  const auto row = [&](const auto&... cells) {
    console.line(fmt::format("{:>4}  {:<16.16}  {:<6}  {:>7}  {:>10}  {:>10}  {}", cells...));
  };
  console.line("");
  row("rank", "host", "device", "threads", "state", "memory", "kernels");
  for (Index rank = 0; rank < std::min(std::ssize(ranks), kMostRows); ++rank) {
    const RankInfo& info = ranks[rank];
    row(rank, info.host, info.device, info.threads,
        format_bytes(optimizer.diagnostics().state_bytes),
        format_bytes(plan.memory.device_bytes + (runtime.on_gpu() ? 0 : plan.memory.host_bytes)),
        info.kernels);
  }
  if (std::ssize(ranks) > kMostRows)
    console.line(fmt::format("and {} more", std::ssize(ranks) - kMostRows));
  console.line("");
  if (settings.warmup > settings.steps && settings.lr > 0) {
    const double reached =
        settings.lr * static_cast<double>(settings.steps) / static_cast<double>(settings.warmup);
    console.notice(
        fmt::format("--warmup {} is longer than --steps {}, so the learning rate rises only to "
                    "{:.3g}, and never to {:.3g}",
                    settings.warmup, settings.steps, reached, settings.lr));
  }
}

}  // namespace lockstep
