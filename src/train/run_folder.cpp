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
constexpr const char* kEventFolder = "tensorboard";

/// Of the log up to the line of step `last`, or of the latest step before it.
Index length_up_to(const fs::path& log, Index last) {
  if (last == 0 || !fs::exists(log)) return 0;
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

RunFolder::RunFolder(const TrainPlan& plan, const RunTotals& start, std::string settings)
    : path_(plan.settings.out),
      metrics_(open_log(path_, plan.settings.resume ? std::optional(start.steps) : std::nullopt)),
      held_(path_),
      batch_log_line_(batch_log_line(plan, start)),
      settings_(std::move(settings)),
      wants_events_(plan.settings.tensorboard),
      layer_norms_(plan.parameters) {
  if (plan.settings.resume)
    EventFile::drop_from(path_ / kEventFolder, start.steps > 0 ? start.steps + 1 : 0);
}

fs::path RunFolder::metrics_file(const fs::path& path) { return path / kMetricsFile; }

RunFolder::~RunFolder() {
  std::error_code ignored;
  if (held_.is_in_place() && fs::is_empty(path_ / kMetricsFile, ignored))
    fs::remove(path_ / kMetricsFile, ignored);
}

void RunFolder::begin_log(Index step) {
  retract(path_ / kSummaryFile);  // Of an earlier end.
  const fs::path path = path_ / kBatchLogFile;
  // Less a line that a kill has cut short.
  NewFile batches(
      path, fs::exists(path) ? static_cast<Index>(MappedFile(path).bytes().rfind('\n') + 1) : 0);
  batches.write(batch_log_line_);
  batches.sync();
  replace_file(path_ / kSettingsFile, settings_);
  if (!wants_events_) return;
  // As a block of code, so that no path is taken for Markdown.
  std::string indented = "    ";
  for (const char letter : settings_)
    indented += letter == '\n' ? "\n    " : std::string(1, letter);
  events_.emplace(path_ / kEventFolder).write_text(step, "settings", indented);
}

void RunFolder::log(const nlohmann::ordered_json& metrics, const StepReport* report) {
  const Index step = metrics["step"];
  if (!std::exchange(has_logged_, true) && held_.is_in_place()) begin_log(step);
  metrics_.write(to_text(metrics));
  if (!events_) return;
  EventFile::Scalars scalars = scalars_of(metrics);
  if (report != nullptr) layer_norms_.append(*report, scalars);
  events_->write(step, scalars);
}

void RunFolder::sync_log() {
  metrics_.sync();
  if (events_) events_->sync();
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
