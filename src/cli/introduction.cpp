#include "cli/introduction.hpp"

#include <algorithm>

#include "cli/shared_options.hpp"
#include "cli/summary.hpp"
#include "core/environment.hpp"
#include "core/host.hpp"

namespace lockstep {
namespace {

void introduce_data(const Console& console, const RunData& data) {
  const std::vector<Sequences>& sources = data.training.sources();
  Index held_out = 0;
  for (const Sequences& set : data.validation) held_out += set.count();
  console.line(fmt::format("data   {} training and {} validation sequences of {} tokens",
                           with_commas(data.training.count()), with_commas(held_out),
                           data.training.seq_len()));
  for (std::size_t number = 0; number < sources.size(); ++number) {
    const Corpus& corpus = sources[number].corpus();
    std::string line = fmt::format("       {} tokens in {} file(s)", with_commas(corpus.size()),
                                   with_commas(std::ssize(corpus.files())));
    if (sources.size() > 1)
      line += fmt::format(" of {}, for {:.3g}% of the sequences", corpus.name(),
                          100 * data.training.shares()[number]);
    if (data.training.packing() == Packing::documents)
      line += fmt::format("; packed by documents, with {:.1f}% padding",
                          100 * sources[number].padding());
    console.line(line);
  }
}

void note_unjoined_peers(const Console& console) {
  for (const char* variable : {"WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    const std::string_view size = environment(variable);
    if (size.empty() || size == "1") continue;
    return console.notice(
        fmt::format("{} is {}, but MPI sees this process alone, so it trains by itself. For one "
                    "job, start it with mpirun or srun --mpi=pmix",
                    variable, size));
  }
}

}  // namespace

void introduce(const Console& console, const Runtime& runtime, const TrainPlan& plan,
               const ShardedAdamW& optimizer) {
  constexpr Index kMostRows = 8;
  const TrainSettings& settings = plan.settings;
  console.line(fmt::format("model  {}: {} parameters in {}", settings.model,
                           with_commas(plan.source.parameter_count()), name_of(settings.dtype)));
  if (const Lora& lora = plan.source.config().lora; lora.is_on())
    console.line(fmt::format("       LoRA of rank {} and alpha {:g} trains {} of them", lora.rank,
                             lora.alpha, with_commas(plan.source.trained_parameter_count())));
  introduce_data(console, plan.data);
  console.line(fmt::format(
      "step   {} sequences, {} a micro-batch; reduce {}, ZeRO-{}, transport: {}",
      settings.global_batch, plan.micro_batch, spelling_of(settings.reduce, kReductions),
      spelling_of(settings.zero, kZeroStages), optimizer.diagnostics().transport));
  if (settings.budget.tokens || settings.budget.epochs)
    console.line(fmt::format("       the budget comes to {} steps", with_commas(plan.steps())));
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
  if (ranks.size() == 1) note_unjoined_peers(console);
  const Index warmup = plan.options.schedule.warmup;
  if (warmup > plan.steps() && settings.lr > 0) {
    const double reached =
        settings.lr * static_cast<double>(plan.steps()) / static_cast<double>(warmup);
    console.notice(
        fmt::format("--warmup {} is longer than --steps {}, so the learning rate rises only to "
                    "{:.3g}, and never to {:.3g}",
                    warmup, plan.steps(), reached, settings.lr));
  }
}

}  // namespace lockstep
