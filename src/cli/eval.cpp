#include <cmath>

#include "cli/commands.hpp"
#include "cli/shared_options.hpp"
#include "io/json.hpp"
#include "model/frozen_weights.hpp"
#include "train/inputs.hpp"
#include "train/model_runner.hpp"

namespace lockstep {

void run_eval(const Invocation& call) {
  std::string model;
  std::vector<std::string> data;
  std::optional<Index> seq_len;
  bool json = false;
  WorldOptions hardware{.device = DeviceChoice::automatic};
  CommandLine options("eval", "Measure a model's loss over all whole windows of some text");
  options.add("--model", model, "A Hugging Face folder");
  options.add("--data", data, "Text, a token per byte: files, folders or globs");
  options.add("--seq-len", seq_len, "Tokens per window (default: the model's context)");
  options.add_flag("--json", json, "Print the result as JSON");
  options.make_required("--model");
  options.make_required("--data");
  add_runtime_options(options, hardware);
  if (!call.parse(options)) return;

  const World ranks = call.start(hardware);
  const Runtime& runtime = ranks.runtime();
  const ModelSource source =
      call.world.together([&] { return open_trained_model(model, runtime); });
  const Windows windows = call.world.together([&] {
    const Index length = choose_seq_len(seq_len, source.config());
    const auto corpus = open_corpus("--data", data, source.config());
    require_a_window("--data: " + corpus->name(), corpus->size(), length);
    return Windows(corpus, {0, corpus->size()}, length);
  });
  const auto weights = call.world.together(
      [&] { return std::make_unique<FrozenWeights>(runtime.device(), runtime.stream(), source); });
  note_tokenizer(source, call.console.notifier());

  runtime.enable_fast_paths(DType::fp32);
  ModelRunner runner(runtime, source.model(), *weights, DType::fp32,
                     comfortable_batch(runtime, windows.seq_len()) * windows.seq_len());
  const LossTally tally = runner.evaluate(windows);
  const double loss = tally.loss / tally.count;
  if (!std::isfinite(loss))
    throw Error("the loss of " + model + " is not finite", Reach::all_ranks);
  const Index tokens = std::llround(tally.count);
  call.console.result(json
                          ? to_text(Json{{"loss", loss}, {"tokens", tokens}})
                          : fmt::format("loss {:.4f} over {} tokens\n", loss, with_commas(tokens)));
}

}  // namespace lockstep
