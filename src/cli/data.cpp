#include <vector>

#include "cli/commands.hpp"
#include "io/json.hpp"
#include "train/batch_log.hpp"

namespace lockstep {

void run_data(const LoneInvocation& call) {
  std::string run;
  std::optional<Index> step;
  bool json = false;
  CommandLine options("data", "Show what a step of a run trained on");
  options.add("RUN", run, "The run's --out");
  options.make_required("RUN");
  options.add_count("--step", step, "From 1");
  options.make_required("--step");
  options.add_flag("--json", json, "Print the result as JSON");
  if (!call.parse(options)) return;

  const auto [windows, positions] = batch_of_step(run, step.value_or(0));
  const Corpus& corpus = windows.corpus();
  nlohmann::ordered_json sequences = Json::array();
  std::vector<Token> tokens(windows.seq_len() + 1);
  for (Index position = positions.begin; position < positions.end; ++position) {
    const Index first = windows.first_token_at(position);
    const auto [file, offset] = corpus.locate(first);
    corpus.read(first, tokens);
    const Json content =
        corpus.is_text() ? Json(std::string(tokens.begin(), tokens.end())) : Json(tokens);
    if (json) {
      sequences.push_back({{"file", file->path().string()},
                           {"offset", offset},
                           {corpus.is_text() ? "text" : "tokens", content}});
    } else {
      // As JSON, so that no control character reaches the terminal.
      call.console.result(
          fmt::format("{} at {}: {}", file->path().string(), offset, to_text(content)));
    }
  }
  if (json)
    call.console.result(
        to_text(nlohmann::ordered_json{{"step", step.value_or(0)}, {"sequences", sequences}}));
}

}  // namespace lockstep
