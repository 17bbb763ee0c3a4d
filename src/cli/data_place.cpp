#include "cli/data_place.hpp"

#include <algorithm>

namespace lockstep {

Json record_sources(const TrainPlan& plan, const std::vector<SourcePlace>& places) {
  Json sources = Json::array();
  for (const auto& [position, origin] : places) {
    const Corpus& corpus = plan.data.training.sources()[sources.size()].corpus();
    sources.push_back({{"data", corpus.fingerprint()}, {"position", position}, {"origin", origin}});
  }
  return sources;
}

DataPlace place_in_data(const Json& record, const TrainPlan& plan, const std::string& checkpoint,
                        const Notify& notify) {
  const Json& settings = record.at("settings");
  const Index tokens_each = count_in(settings, "--seq-len", checkpoint);
  if (tokens_each != plan.seq_len() && !plan.settings.no_shuffle) {
    notify(
        "with another --seq-len the run goes on at the same share of the epoch, but in another "
        "order: "
        "the rest of this epoch repeats some text that it has had, and leaves as much out");
  }
  // With another length of sequence, the run goes on after as many tokens.
  const auto position_in = [&](const Json& object, const char* name) {
    return ceil_div(count_in(object, name, checkpoint) * tokens_each, plan.seq_len());
  };
  DataPlace place{position_in(record, "data_position")};
  const std::vector<Sequences>& sources = plan.data.training.sources();
  if (sources.size() == 1 && !record.contains("sources")) return place;

  Json saved = record.value(
      "sources",
      Json::array({{{"data", settings.at("--data")}, {"position", record.at("data_position")}}}));
  const bool is_same_mixture = record.contains("sources") && tokens_each == plan.seq_len() &&
                               settings.at("--data") == plan.data.fingerprint() &&
                               settings.at("--data-weights") == plan.settings.data_weights;
  for (const Sequences& source : sources) {
    const std::string fingerprint = source.corpus().fingerprint();
    // NOLINTNEXTLINE(modernize-use-ranges): JSON is no range
    const auto same = std::find_if(saved.begin(), saved.end(), [&](const Json& each) {
      return each.at("data") == fingerprint;
    });
    SourcePlace& own = place.sources.emplace_back();
    if (same == saved.end()) continue;
    own.position = position_in(*same, "position");
    own.origin = is_same_mixture ? position_in(*same, "origin") : own.position;
    saved.erase(same);
  }
  if (sources.size() == 1) place.sequences = place.sources.front().position;
  return place;
}

}  // namespace lockstep
