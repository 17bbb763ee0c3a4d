#include "study/prediction.hpp"

#include <algorithm>
#include <cmath>
#include <span>
#include <utility>

#include "optim/layout/lay_out.hpp"
#include "optim/option_checks.hpp"
#include "optim/rules/adamw.hpp"
#include "optim/store/storage.hpp"
#include "runtime/optimizer_plan.hpp"
#include "study/collective_costs.hpp"
#include "train/micro_batch.hpp"
#include "train/step_costs.hpp"

namespace lockstep {
namespace {

// Measured on the CPU's kernels, against large matmuls and a plain copy.
/// Attention does 7 of the 12 counted matmuls, at two thirds of the speed.
constexpr double kAttentionCost = 7.0 / 12 * 1.5;
/// How often a kept activation's bytes pass through memory outside the matmuls.
constexpr double kActivationPasses = 3;
/// Packing an operand costs as much as so many more rows or columns of the matmul.
constexpr double kPackingCost = 12;
/// Of the kernels and the reference check.
constexpr double kScratchBytes = 6 << 20;

/// Of rank 0, which has the most.
Index sequences_of_a_rank(Index global_batch, Index micro_batch, int ranks) {
  const Index round = micro_batch * ranks;
  return global_batch / round * micro_batch + std::min(micro_batch, global_batch % round);
}

double seconds_per_token(const TrainSettings& settings, const ModelConfig& config, Index seq_len,
                         Index micro_batch, const Machine& machine) {
  const TokenFlops flops = flops_per_token(config, seq_len);
  const double packing = 1 + kPackingCost / static_cast<double>(config.width) +
                         kPackingCost / static_cast<double>(micro_batch * seq_len);
  const double moved =
      kActivationPasses * activation_bytes(config, {settings.dtype, 1, config.vocabulary, true});
  const double once = (packing * flops.matmuls + kAttentionCost * flops.attention) / machine.flops +
                      moved / machine.memory_rate;
  if (settings.recompute) return once * 4 / 3;
  // The norms and the activation once more, which are about a third of those passes.
  return once + (settings.recompute_light ? moved / kActivationPasses / machine.memory_rate : 0);
}

double update_seconds(const TrainSettings& settings, double parameters, int ranks,
                      const Machine& machine) {
  // Two reads of the gradient; m, v and the master read and written; and a 16-bit weight written.
  const Index bytes = 2 * size_of(settings.grad_dtype) + 8 + 4 * size_of(settings.moment_dtype) +
                      (settings.dtype == DType::fp32 ? 0 : 2);
  return parameters / (settings.zero > 0 ? ranks : 1) * static_cast<double>(bytes) /
         machine.memory_rate;
}

double exposed_seconds(const Traffic& traffic, double micro_batch_seconds, const Options& options,
                       const ParamLayout& layout, const Machine& machine) {
  const int ranks = layout.all_ranks();
  if (ranks == 1) return 0;
  const RankSet group{layout.ranks()};
  const RankSet replicas{ranks / layout.ranks(), layout.ranks()};
  const auto buckets = static_cast<double>(traffic.buckets);
  const auto rounds = static_cast<double>(traffic.rounds);
  // The cores that would move data within a host are those that compute.
  const bool overlaps = options.overlap && (machine.is_gpu || ranks > machine.ranks_per_host);
  const double forward = overlaps ? micro_batch_seconds / 3 : 0;
  // Of each bucket's seconds, one bucket's can never be hidden.
  const auto exposed = [&](double each, double hidden) {
    return std::max(buckets * each - hidden, each);
  };

  const double gradient_bytes = traffic.gradient_bytes / rounds / buckets;
  const bool all_reduces = options.reduction != Reduction::ordered &&
                           (zero_stage(options) == 0 || options.reduction == Reduction::allreduce);
  const double reduction =
      (all_reduces ? all_reduce_seconds : reduce_scatter_seconds)(gradient_bytes, group, machine) +
      all_reduce_seconds(traffic.replica_bytes / rounds / buckets, replicas, machine);
  const double ledger = all_reduce_seconds(0, {ranks}, machine);
  if (zero_stage(options) == 3) {
    const double all_gather =
        reduce_scatter_seconds(traffic.weight_bytes / 2 / rounds / buckets, group, machine);
    return ledger +
           rounds * (exposed(all_gather, forward) + exposed(all_gather + reduction, 2 * forward));
  }
  const double all_gather =
      traffic.weight_bytes > 0
          ? reduce_scatter_seconds(traffic.weight_bytes / buckets, group, machine)
          : 0;
  return ledger + rounds * exposed(reduction, 2 * forward) + exposed(all_gather, forward);
}

/// With no `ranks`, only the settings as they are.
std::vector<TrainSettings> shardings_of(const TrainSettings& settings, int ranks,
                                        const Machine& machine) {
  std::vector<TrainSettings> all{settings};
  for (int zero = 1; ranks > 0 && zero <= (settings.reduce == Reduction::allreduce ? 1 : 3);
       ++zero) {
    all.push_back(settings);
    all.back().zero = zero;
    for (Index group = machine.ranks_per_host;
         group < ranks && settings.reduce != Reduction::ordered; group *= 4) {
      if (ranks % group != 0) continue;
      all.push_back(all.back());
      all.back().shard_ranks = group;
    }
  }
  return all;
}

}  // namespace

ParamLayout layout_of(const TrainSettings& settings, const ModelSource& source, int ranks,
                      const Options& options, const WorkSizes& sizes) {
  std::vector<TensorPlan> tensors;
  for (const ParamSpec& spec : source.model().params.specs()) {
    TensorPlan& tensor = tensors.emplace_back(TensorPlan{.name = spec.name, .shape = spec.shape});
    tensor.padding = spec.padding();
    tensor.uses = spec.uses;
    tensor.unit = spec.unit;
    tensor.format.weight_dtype = settings.dtype;
    if (spec.frozen) continue;
    tensor.format.gradient_dtype = settings.grad_dtype;
    tensor.format.master = settings.dtype != DType::fp32;
    tensor.format.rule = &adamw_rule(false, settings.moment_dtype);
  }
  return lay_out(std::move(tensors), options, ranks, sizes);
}

Prediction predict(const TrainSettings& settings, const ModelSource& source, int ranks,
                   const Machine& machine) {
  const WorkSizes sizes = machine.is_gpu ? gpu_work_sizes() : WorkSizes{};
  StepShape shape = shape_step(settings, source.config(), ranks, sizes);
  const ParamLayout layout = layout_of(settings, source, ranks, shape.options, sizes);
  if (machine.gpu_bytes > 0) {
    shape = shape_step(settings, source.config(), ranks, sizes,
                       machine.gpu_bytes - memory_need(layout, shape.options).device_bytes);
  }
  const auto& [seq_len, micro_batch, options] = shape;
  const auto parameters = static_cast<double>(source.trained_parameter_count());
  const bool shares_memory =
      !machine.is_gpu && ranks <= machine.ranks_per_host && layout.ranks() == ranks;
  const Traffic traffic = traffic_of(layout, options, shares_memory);

  const MemoryNeed need = memory_need(layout, options);
  const MicroBatches micro_batches{settings, source.config(), sizes, seq_len};
  const double activations = micro_batches.activation_bytes(micro_batch);
  double memory = need.device_bytes + micro_batches.bytes(micro_batch);
  if (!machine.is_gpu) {
    // What a rank reads of its neighbours' gradients counts as resident too.
    const auto neighbours = static_cast<double>(std::min<Index>(ranks, machine.ranks_per_host) - 1);
    const double shared = zero_stage(options) >= 2
                              ? static_cast<double>(Storage::staging_bytes(layout, options))
                              : parameters * static_cast<double>(size_of(settings.grad_dtype));
    memory += machine.idle_bytes + kScratchBytes + need.host_bytes + neighbours / ranks * shared;
  }
  Prediction prediction{
      ranks,
      settings.global_batch,
      micro_batch,
      settings.global_batch * seq_len,
      need.device_bytes,
      activations,
      memory,
      traffic.bytes(),
      settings.zero,
      settings.shard_ranks,
      recompute_of(settings),
      std::max<Index>(0, ranks - ceil_div(settings.global_batch, micro_batch)),
      machine.gpu_bytes > 0 ? std::optional(memory <= machine.gpu_bytes) : std::nullopt};

  const bool knows_links =
      ranks == 1 || (ranks > machine.ranks_per_host ? machine.network_rate : machine.link_rate) > 0;
  if (machine.flops <= 0 || machine.memory_rate <= 0 || !knows_links) return prediction;
  const double each = seconds_per_token(settings, source.config(), seq_len, micro_batch, machine) *
                      static_cast<double>(seq_len);
  const auto compute = [each](Index sequences) { return each * static_cast<double>(sequences); };
  prediction.seconds = {compute(sequences_of_a_rank(settings.global_batch, micro_batch, ranks)),
                        exposed_seconds(traffic, compute(micro_batch), options, layout, machine),
                        update_seconds(settings, parameters, layout.ranks(), machine)};
  return prediction;
}

Prediction predict_best(const TrainSettings& settings, const ModelSource& source, int ranks,
                        const Machine& machine, OpenChoices open) {
  std::vector<TrainSettings> candidates =
      shardings_of(settings, open.sharding ? ranks : 0, machine);
  for (std::size_t i = 0, count = candidates.size(); open.recomputation && i < 2 * count; ++i) {
    TrainSettings more = candidates[i % count];
    (i < count ? more.recompute_light : more.recompute) = true;
    candidates.push_back(std::move(more));
  }
  // A simpler one, which comes earlier, stays unless another is clearly faster.
  constexpr double kClearly = 0.99;
  Prediction best = predict(candidates.front(), source, ranks, machine);
  for (const TrainSettings& candidate : std::span(candidates).subspan(1)) {
    const Prediction other = predict(candidate, source, ranks, machine);
    const bool is_faster =
        other.seconds && best.seconds && other.seconds->total() < kClearly * best.seconds->total();
    if (best.fits == true ? other.fits == true && is_faster
                          : other.memory_bytes < best.memory_bytes || other.fits == true)
      best = other;
  }
  return best;
}

}  // namespace lockstep
