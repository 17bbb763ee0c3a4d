#include <cmath>

#include "cli/commands.hpp"
#include "cli/shared_options.hpp"
#include "io/json.hpp"
#include "model/frozen_weights.hpp"
#include "train/data/run_data.hpp"
#include "train/inputs.hpp"
#include "train/model_lookup.hpp"
#include "train/model_runner.hpp"

namespace lockstep {

void run_eval(const Invocation& call) {
  ModelRequest model;
  DType dtype = DType::fp32;
  TrainSettings data;
  std::optional<Index> seq_len;
  bool json = false;
  WorldOptions hardware{.device = DeviceChoice::automatic};
  CommandLine options("eval", "Measure a model's loss over some data");
  options.add_path("--model", model.name,
                   "A Hugging Face folder or name, an adapter or a checkpoint");
  add_base_option(options, model.base);
  options.add("--dtype", dtype, kDTypes, "Of weights and activations");
  add_data_options(options, data);
  options.add_count("--seq-len", seq_len,
                    "Tokens per sequence (default: the model's context, up to 2048)");
  options.add_flag("--json", json, "Print the result as JSON");
  options.make_required("--model");
  options.make_required("--data");
  add_runtime_options(options, hardware);
  if (!call.parse(options)) return;

  const World ranks = call.start(hardware);
  const Runtime& runtime = runtime_of(ranks);
  const ModelSource source = open_trained_model(call.world, model).source;
  const Index length =
      call.world.run_and_sync_errors([&] { return choose_seq_len(seq_len, source.config()); });
  const Sequences sequences =
      open_evaluation_data(data, source, length, call.world, call.console.notifier());
  const Index micro_batch_tokens = comfortable_batch(runtime.backend().sizes, length) * length;
  const auto weights = call.world.run_and_sync_errors([&] {
    require_room_to_infer(source, dtype, micro_batch_tokens, runtime);
    return std::make_unique<FrozenWeights>(runtime.backend(), runtime.stream(), source, dtype);
  });

  runtime.enable_fast_paths(dtype);
  ModelRunner runner(runtime, source.model(), *weights, dtype, micro_batch_tokens);
  const LossTally tally = runner.loss_over(sequences, {0, sequences.count()});
  const double loss = tally.loss / tally.count;
  if (!std::isfinite(loss))
    throw Error("the loss of " + model.name + " is not finite", Reach::all_ranks);
  const Index tokens = std::llround(tally.count);
  call.console.result(json ? to_text(Json{{"loss", loss}, {"tokens", tokens}})
                           : fmt::format("loss {:.4f} over {} tokens of {} file(s)\n", loss,
                                         with_commas(tokens), sequences.corpus().files().size()));
}

}  // namespace lockstep
