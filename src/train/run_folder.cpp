#include "train/run_folder.hpp"

#include <cmath>
#include <utility>

#include "checkpoint/step_names.hpp"
#include "io/json.hpp"
#include "io/mapped_file.hpp"
#include "train/data/batch_log.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr const char* kMetricsFile = "metrics.jsonl";
constexpr const char* kSummaryFile = "summary.json";

/// Of the log up to the line of step `last`, or of the latest step before it.
Index length_up_to(const fs::path& log, Index last) {
  if (!fs::exists(log)) return 0;
  const MappedFile file(log);
  const std::string_view text = file.bytes();
  std::size_t length = 0;
  for (std::size_t begin = 0, end = 0; (end = text.find('\n', begin)) != std::string_view::npos;
       begin = end + 1) {
    const Json record = Json::parse(text.substr(begin, end - begin), nullptr, false);
    if (!record.is_object()) continue;
    if (record.value("step", Json()) > last) break;
    length = end + 1;
  }
  return static_cast<Index>(length);
}

NewFile open_log(const fs::path& path, std::optional<Index> resumed_after) {
  try {
    if (!resumed_after) return NewFile(path / kMetricsFile);
    return {path / kMetricsFile, length_up_to(path / kMetricsFile, *resumed_after)};
  } catch (const Error& failure) {
    reject("--out: {}", failure.what());
  }
}

}  // namespace

void RunFolder::require_usable(const fs::path& path, bool resume) {
  std::error_code unreadable;  // Making the folder will name the cause.
  require(!path.empty(), "--out must name a folder");
  require(!fs::exists(path, unreadable) || fs::is_directory(path, unreadable),
          "--out: {} is not a folder", path.string());
  const bool has_checkpoints =
      !for_option("--out", [&] { return checkpoint::steps_in(checkpoint_folder(path)); }).empty();
  if (resume && has_checkpoints) return;
  require(!has_checkpoints,
          "--out: {} already holds a run; go on with it by --resume, or choose another folder",
          path.string());

  // A run that was killed before its first checkpoint has left nothing worth keeping.
  std::vector signs{path / kSummaryFile, model_folder(path), adapter_folder(path)};
  if (!resume)
    signs.insert(signs.end(), {path / kMetricsFile, draft_of(signs[0]), draft_of(signs[1])});
  for (const fs::path& sign : signs) {
    require(!fs::exists(fs::symlink_status(sign, unreadable)),
            "--out: {} already holds a run ({}), with no checkpoint; choose another folder, or "
            "remove this one",
            path.string(), sign.filename().string());
  }
}

RunFolder::RunFolder(fs::path path, std::optional<Index> resumed_after, std::string batch_log_line)
    : path_(std::move(path)),
      metrics_(open_log(path_, resumed_after)),
      held_(path_),
      batch_log_line_(std::move(batch_log_line)) {}

fs::path RunFolder::metrics_file(const fs::path& path) { return path / kMetricsFile; }

RunFolder::~RunFolder() {
  std::error_code ignored;
  if (held_.is_in_place() && fs::is_empty(path_ / kMetricsFile, ignored))
    fs::remove(path_ / kMetricsFile, ignored);
}

void RunFolder::begin_log() {
  retract(path_ / kSummaryFile);  // Of an earlier end.
  const fs::path path = path_ / kBatchLogFile;
  // Less a line that a kill has cut short.
  NewFile batches(
      path, fs::exists(path) ? static_cast<Index>(MappedFile(path).bytes().rfind('\n') + 1) : 0);
  batches.write(batch_log_line_);
  batches.sync();
}

void RunFolder::log(const StepRecord& record, const StepConstants& constants) {
  if (!std::exchange(has_logged_, true) && held_.is_in_place()) begin_log();
  // A number that is not finite is written as null.
  const StepReport& report = record.report;
  nlohmann::ordered_json line = {
      {"step", record.step},
      {"loss", report.count() == 0 ? Json() : Json(report.loss())},
      {"grad_norm", report.grad_norm()},
      {"clip_factor", report.clip_factor()},
      {"lr", report.lr()},
      {"loss_scale", report.loss_scale()},
      {"skipped", report.skipped()},
      {"step_ms", 1e3 * record.seconds},
      {"tokens_per_s", static_cast<double>(record.tokens) / record.seconds},
      {"target_tokens", std::llround(report.count())}};
  for (std::size_t work = 0; work < kWorkNames.size(); ++work)
    line["phase_ms"][kWorkNames[work]] = std::round(1e6 * record.phases.by_work[work]) / 1e3;
  line["bytes_sent"] = std::llround(constants.bytes_sent);
  const bool is_timed = report.slowest_seconds() > 0;
  line["slowest_rank"] = is_timed ? Json(report.slowest_rank()) : Json();
  line["slowest_rank_ms"] = is_timed ? Json(1e3 * report.slowest_seconds()) : Json();
  line["mfu"] = constants.ideal_seconds ? Json(*constants.ideal_seconds / record.seconds) : Json();
  if (report.skipped()) line["skip_cause"] = record.skip_cause;
  if (const std::optional<Spike> spike = report.spike())
    line["spike_deviations"] = spike->deviations;
  if (record.validation) {
    line["val_loss"] = record.validation->loss;
    if (!record.validation->by_source.empty()) line["val_losses"] = record.validation->by_source;
  }
  metrics_.write(to_text(line));
}

std::string RunFolder::standing_summary(const RunTotals& totals, bool is_finished) const {
  if (!fs::exists(path_ / kSummaryFile) || !fs::exists(model_folder(path_) / kWeightsFile))
    return {};
  const std::string text(MappedFile(path_ / kSummaryFile).bytes());
  const Json summary = Json::parse(text, nullptr, false);
  if (!summary.is_object()) return {};
  // Another rank count changes the last digits of a validation loss, and other data more.
  const Json val_loss = summary.value("val_loss", Json());
  const bool has_same_loss = totals.validation && val_loss.is_number()
                                 ? std::abs(totals.validation->loss - val_loss.get<double>()) < 1e-6
                                 : !totals.validation;
  const bool stands = summary.value("steps", Json()) == totals.steps &&
                      summary.value("exported", Json(true)) == true &&
                      summary.value("stopped_by", Json()).is_null() == is_finished && has_same_loss;
  return stands ? text : std::string();
}

void RunFolder::write_summary(const std::string& json) {
  sync_log();
  replace_file(path_ / kSummaryFile, json);
}

}  // namespace lockstep
