#include "train/batch_log.hpp"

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

}  // namespace

std::string batch_log_line(const TrainPlan& plan, const RunTotals& start) {
  const TrainSettings& settings = plan.settings;
  std::vector<std::string> data(settings.data.size());
  std::ranges::transform(settings.data, data.begin(), [](const std::string& path) {
    return std::filesystem::absolute(path).string();
  });
  return to_text(nlohmann::ordered_json{{"first_step", start.steps + 1},
                                        {"last_step", settings.steps},
                                        {"data_position", start.windows},
                                        {"global_batch", settings.global_batch},
                                        {"seq_len", plan.training.seq_len()},
                                        {"seed", settings.seed},
                                        {"shuffle", !settings.no_shuffle},
                                        {"data", data},
                                        {"raw_format", settings.data_format},
                                        {"vocabulary", plan.source.config().vocabulary},
                                        {"training_tokens", plan.training.tokens().end},
                                        {"fingerprint", plan.training.corpus().fingerprint()}});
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
    const auto corpus =
        std::make_shared<const Corpus>(job.at("data").get<std::vector<std::string>>(),
                                       count("vocabulary"), job.at("raw_format").get<RawFormat>());
    require(job.at("fingerprint") == corpus->fingerprint(), "{} has changed since the run read it",
            corpus->name());
    const Index tokens = count("training_tokens");
    const Index batch = count("global_batch");
    const Index steps_before = step - count("first_step");
    require(count("seq_len") > 0 && count("seq_len") < tokens && tokens <= corpus->size() &&
                batch <= Index{1} << 24 && steps_before <= Index{1} << 38 &&
                count("data_position") < Index{1} << 62,
            "{} is damaged", log.string());
    const Index first = count("data_position") + steps_before * batch;
    return {Windows(corpus, {0, tokens}, count("seq_len"),
                    data_shuffle(job.at("seed"), job.at("shuffle"))),
            {first, first + batch}};
  } catch (const Json::exception& error) {
    reject("{} is damaged: {}", log.string(), error.what());
  }
}

}  // namespace lockstep
