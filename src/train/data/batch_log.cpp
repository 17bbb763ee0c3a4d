#include "train/data/batch_log.hpp"

#include <algorithm>
#include <fstream>
#include <memory>
#include <vector>

#include "io/input_file.hpp"
#include "io/json.hpp"

namespace lockstep {
namespace {

/// A later job replaces the steps of an earlier one, from its first on.
Json job_of_step(const std::filesystem::path& log, Index step) {
  std::ifstream lines(log);
  if (!lines) reject_unreadable(log);
  Json found;
  for (std::string line; std::getline(lines, line);) {
    Json job = Json::parse(line, nullptr, false);
    if (job.is_object() && count_in(job, "first_step", log.string()) <= step)
      found = std::move(job);
  }
  return found;
}

Mixture reopen(const Json& job, const std::filesystem::path& run) {
  const std::string log = (run / kBatchLogFile).string();
  const Index seq_len = count_in(job, "seq_len", log);
  std::vector<Sequences> sources;
  std::vector<double> shares;
  std::vector<SourcePlace> places;
  for (const Json& source : job.at("sources")) {
    const auto corpus = std::make_shared<const Corpus>(
        source.at("data").get<std::vector<std::string>>(), count_in(job, "vocabulary", log),
        job.at("raw_format").get<RawFormat>(), "", run);
    require(source.at("fingerprint") == corpus->fingerprint(),
            "{} has changed since the run read it", corpus->name());
    const CorpusPart part{corpus,
                          {0, count_in(source, "training_tokens", log)},
                          seq_len,
                          job.at("packed") ? Packing::documents : Packing::stream};
    shares.push_back(source.at("weight"));
    places.push_back({count_in(source, "position", log), count_in(source, "origin", log)});
    require(seq_len > 0 && seq_len <= Index{1} << 31 && part.tokens.end <= corpus->size() &&
                shares.back() >= 0 && places.back().origin <= places.back().position &&
                places.back().position < Index{1} << 52,
            "{} is damaged", log);
    sources.emplace_back(part, data_shuffle(job.at("seed"), job.at("shuffle")),
                         lay_out_epoch(part, nullptr));
    require(sources.back().count() > 0, "{} is damaged", log);
  }
  require(!sources.empty(), "{} is damaged", log);
  Mixture data(std::move(sources), shares);
  data.start_at(count_in(job, "data_position", log), places);
  return data;
}

}  // namespace

std::string batch_log_line(const TrainPlan& plan, const RunTotals& start) {
  const TrainSettings& settings = plan.settings;
  Json sources = Json::array();
  for (std::vector<std::string>& paths : paths_by_source(settings)) {
    for (std::string& path : paths) path = std::filesystem::absolute(path).string();
    const std::size_t number = sources.size();
    const Sequences& source = plan.data.training.sources()[number];
    const SourcePlace place = start.sources.empty() ? SourcePlace() : start.sources[number];
    sources.push_back(
        {{"data", paths},
         {"fingerprint", source.corpus().fingerprint()},
         {"training_tokens", source.tokens().end},
         {"weight", settings.data_weights.empty() ? 1 : settings.data_weights[number]},
         {"position", place.position},
         {"origin", place.origin}});
  }
  return to_text(
      nlohmann::ordered_json{{"first_step", start.steps + 1},
                             {"last_step", plan.steps()},
                             {"data_position", start.sequences},
                             {"global_batch", settings.global_batch},
                             {"seq_len", plan.seq_len()},
                             {"packed", plan.data.training.packing() == Packing::documents},
                             {"seed", settings.seed},
                             {"shuffle", !settings.no_shuffle},
                             {"raw_format", settings.data_format},
                             {"vocabulary", plan.source.config().vocabulary},
                             {"sources", sources}});
}

LoggedBatch batch_of_step(const std::filesystem::path& run, Index step) {
  const std::filesystem::path log = run / kBatchLogFile;
  require(is_there(log),
          "{} has no {}: it is no run, or one of the first release, or has taken no step",
          run.string(), kBatchLogFile);
  const Json job = job_of_step(log, step);
  const auto count = [&](const char* name) { return count_in(job, name, log.string()); };
  require(job.is_object() && step <= count("last_step"), "--step: {} has no step {}", run.string(),
          step);
  try {
    const Index batch = count("global_batch");
    const Index steps_before = step - count("first_step");
    require(batch <= Index{1} << 24 && steps_before <= Index{1} << 38 &&
                count("data_position") < Index{1} << 62,
            "{} is damaged", log.string());
    const Index first = count("data_position") + steps_before * batch;
    return {reopen(job, run), {first, first + batch}};
  } catch (const Json::exception& error) {
    reject("{} is damaged: {}", log.string(), error.what());
  }
}

}  // namespace lockstep
