#pragma once

#include "cli/command_line.hpp"
#include "io/token_layout.hpp"
#include "lockstep/options.hpp"
#include "runtime/runtime.hpp"
#include "train/train_settings.hpp"

// The options that several commands have.

namespace lockstep {

inline constexpr Choices<DType, 3> kDTypes{
    {{"fp32", DType::fp32}, {"bf16", DType::bf16}, {"fp16", DType::fp16}}};
inline constexpr Choices<DType, 2> kMomentDTypes{{{"fp32", DType::fp32}, {"bf16", DType::bf16}}};
inline constexpr Choices<Rule, 2> kOptimizers{{{"adamw", Rule::adamw}, {"muon", Rule::muon}}};
inline constexpr Choices<Reduction, 3> kReductions{{{"scatter", Reduction::scatter},
                                                    {"allreduce", Reduction::allreduce},
                                                    {"ordered", Reduction::ordered}}};
inline constexpr Choices<int, 4> kZeroStages{{{"0", 0}, {"1", 1}, {"2", 2}, {"3", 3}}};
inline constexpr Choices<ScheduleKind, 4> kSchedules{{{"constant", ScheduleKind::constant},
                                                      {"cosine", ScheduleKind::cosine},
                                                      {"linear", ScheduleKind::linear},
                                                      {"wsd", ScheduleKind::wsd}}};
inline constexpr Choices<DeviceChoice, 3> kDevices{
    {{"auto", DeviceChoice::automatic}, {"cpu", DeviceChoice::cpu}, {"cuda", DeviceChoice::cuda}}};
inline constexpr Choices<TransportChoice, 2> kTransports{
    {{"auto", TransportChoice::automatic}, {"messages", TransportChoice::messages}}};

inline constexpr Choices<RawFormat, 6> kRawFormats{{{"auto", RawFormat::automatic},
                                                    {"text", RawFormat::text},
                                                    {"uint16", RawFormat::uint16},
                                                    {"uint32", RawFormat::uint32},
                                                    {"int32", RawFormat::uint32},
                                                    {"int64", RawFormat::int64}}};

inline constexpr Choices<Packing, 3> kPackings{
    {{"auto", Packing::automatic}, {"stream", Packing::stream}, {"documents", Packing::documents}}};

inline void add_data_options(CommandLine& options, TrainSettings& settings) {
  options.add("--data", settings.data,
              "Token files, or text with a token per byte: files, folders or globs");
  options.add("--data-format", settings.data_format, kRawFormats, "Of files that have no header");
  options.add("--packing", settings.packing, kPackings,
              "documents keeps attention within each; auto takes that for conversations");
}

inline void add_size_options(CommandLine& options, ModelSize& size) {
  options.add("--width", size.width, "Of a fresh model, in place of its config's");
  options.add("--layers", size.layers, "The same");
  options.add("--heads", size.heads, "The same (default: as many as keep the size of a head)");
}

inline void add_base_option(CommandLine& options, std::string& base) {
  options.add_path("--base", base, "Where an adapter's base model is now, if it has moved");
}

inline void add_runtime_options(CommandLine& options, WorldOptions& runtime) {
  options.section("Hardware");
  options.add("--device", runtime.device, kDevices, "Where to compute");
  options.add("--threads", runtime.threads,
              "Per rank; 0 for its share of the cores it is bound to");
  options.add("--transport", runtime.transport, kTransports, "auto shares memory within a host");
  options.add("--timeout", runtime.timeout, "Seconds that a rank may wait for the others");
  options.add_flag("--tf32", runtime.tf32, "Let a GPU round the operands of fp32 matmuls to TF32");
  options.add_words("--disable-fast-paths", runtime.disable_fast_paths,
                    {kFastPathNames.begin(), kFastPathNames.end()},
                    "Take the plain path for these");
  options.add_flag("--nondeterministic-attention", runtime.nondeterministic_attention,
                   "On a GPU, give up the same bits for less memory at long sequences");
  options.add_flag("--share-gpu", runtime.share_gpu, "Let ranks share a GPU: slow, and for tests");
}

inline void add_precision_options(CommandLine& options, DType& weights, DType& gradients,
                                  DType& moments) {
  options.section("Precision");
  options.add("--dtype", weights, kDTypes, "Of weights and activations");
  options.add("--grad-dtype", gradients, kDTypes, "In which gradients are kept and sent");
  options.add("--moment-dtype", moments, kMomentDTypes,
              "Of the optimizer's moments; bf16 rounds stochastically");
}

template <class Stage, std::size_t kCount>
void add_sharding_options(CommandLine& options, Reduction& reduction, Stage& stage,
                          const Choices<Stage, kCount>& stages, std::optional<Index>& bucket_size) {
  options.section("Parallelism");
  options.add("--reduce", reduction, kReductions,
              "allreduce gives each rank the whole gradient; ordered, the same bits at any count");
  options.add(
      "--zero", stage, stages,
      "Shard nothing (0), the optimizer's state (1), gradients too (2), or weights too (3)");
  options.add("--bucket-size", bucket_size,
              "Elements reduced at a time under --zero 0 and 1 (default: 2^20; on a GPU 2^24)");
}

inline void add_zero_options(CommandLine& options, TrainSettings& settings) {
  add_sharding_options(options, settings.reduce, settings.zero, kZeroStages, settings.bucket_size);
  options.add("--shard-ranks", settings.shard_ranks,
              "Shard within groups of so many, and replicate across them; 0 for all");
}

}  // namespace lockstep
