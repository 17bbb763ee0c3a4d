#include <limits>

#include "checkpoint/shared_folder.hpp"
#include "cli/commands.hpp"
#include "cli/shared_options.hpp"
#include "io/input_file.hpp"
#include "train/export_files.hpp"
#include "train/model_export.hpp"

namespace lockstep {
namespace {

Index rank_of_adapter(const ModelRequest& request) {
  const ModelSource source = inspect_model(request);
  const std::optional<Adapter>& adapter = source.files().adapter;
  if (!adapter) reject("--adapter: {} was not trained with LoRA", request.name);
  return adapter->lora.rank;
}

}  // namespace

void run_export(const Invocation& call) {
  ModelRequest request;
  std::string out;
  DType dtype = DType::fp32;
  Index shard_bytes = TrainSettings().max_shard_size;
  bool as_adapter = false;
  CommandLine options("export", "Write a checkpoint as a Hugging Face folder");
  options.add_path("CHECKPOINT", request.name, "Or anything else with weights that --model takes");
  options.add_path("--out", out, "A new or empty folder");
  options.add("--dtype", dtype, kDTypes, "Of the weights");
  options.add_flag("--adapter", as_adapter,
                   "Write LoRA's adapter for peft, and not the merged model");
  add_base_option(options, request.base);
  options.add_path("--tokenizer", request.tokenizer, "For a model that has none");
  options.add_count("--max-shard-size", shard_bytes,
                    "Bytes beyond which weights go in several files");
  options.make_required("CHECKPOINT");
  options.make_required("--out");
  if (!call.parse(options)) return;

  const HostGroup& world = call.world;
  const std::filesystem::path folder = world.run_and_sync_errors([&] {
    std::error_code unreadable;
    require(shard_bytes > 0, "--max-shard-size must be positive, not {}", shard_bytes);
    require(!out.empty(), "--out must name a folder");
    require(!is_there(out) || (std::filesystem::is_directory(out, unreadable) &&
                               std::filesystem::is_empty(out, unreadable)),
            "--out: {} exists; choose a new or empty folder", out);
    if (as_adapter) {
      request.tuning = {.lora_rank = rank_of_adapter(request), .has_dropout_of_config = true};
      shard_bytes = std::numeric_limits<Index>::max();
    }
    return checkpoint::tidy_path(std::filesystem::weakly_canonical(out));
  });
  const VerifiedModel model = open_trained_model(world, request);
  const ExportFiles files(model, dtype);
  write_export(
      world, folder, as_adapter ? files.of_adapter() : files.of_model(),
      [&](const auto& draft) { write_weights_of(world, model.source, draft, dtype, shard_bytes); });
  call.console.line(fmt::format("{} parameters in {}, {} a tokenizer: {}",
                                with_commas(model.source.trained_parameter_count()), name_of(dtype),
                                model.source.has_tokenizer() ? "with" : "without", out));
}

}  // namespace lockstep
