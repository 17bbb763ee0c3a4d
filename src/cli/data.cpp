#include <vector>

#include "cli/commands.hpp"
#include "io/json.hpp"
#include "train/data/batch_log.hpp"

namespace lockstep {

namespace {

nlohmann::ordered_json describe_document(const Corpus& corpus, Range inputs) {
  std::vector<Token> tokens(inputs.size() + 1);
  corpus.read(inputs.begin, tokens);
  const auto [file, offset] = corpus.locate(inputs.begin);
  nlohmann::ordered_json document{{"file", file->path().string()}, {"offset", offset}};
  if (corpus.is_text()) {
    document["text"] = std::string(tokens.begin(), tokens.end());
  } else {
    document["tokens"] = tokens;
  }
  return document;
}

}  // namespace

void run_data(const LoneInvocation& call) {
  std::string run;
  std::optional<Index> step;
  bool json = false;
  CommandLine options("data", "Show what a step of a run trained on");
  options.add_path("RUN", run, "The run's --out");
  options.make_required("RUN");
  options.add_count("--step", step, "From 1");
  options.make_required("--step");
  options.add_flag("--json", json, "Print the result as JSON");
  if (!call.parse(options)) return;

  const auto [data, positions] = batch_of_step(run, step.value_or(0));
  nlohmann::ordered_json sequences = Json::array();
  for (Index position = positions.begin; position < positions.end; ++position) {
    const auto [source, own] = data.locate(position);
    nlohmann::ordered_json documents = Json::array();
    for (const Range inputs : source->inputs_at(own)) {
      documents.push_back(describe_document(source->corpus(), inputs));
      const auto& document = documents.back();
      // As JSON, so that no control character reaches the terminal.
      if (!json)
        call.console.result(fmt::format("{}{} at {}: {}", documents.size() > 1 ? "  and " : "",
                                        document["file"].get<std::string>(),
                                        document["offset"].dump(), to_text(document.back())));
    }
    sequences.push_back(documents.front());
    if (data.packing() == Packing::documents) sequences.back()["documents"] = documents;
  }
  if (json)
    call.console.result(
        to_text(nlohmann::ordered_json{{"step", step.value_or(0)}, {"sequences", sequences}}));
}

}  // namespace lockstep
