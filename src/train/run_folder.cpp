#include "train/run_folder.hpp"

#include <utility>

#include "io/json.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr const char* kMetricsFile = "metrics.jsonl";
constexpr const char* kSummaryFile = "summary.json";

NewFile claim(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  require(!error, "--out: cannot create {}: {}", path.string(), error.message());
  try {
    return NewFile(path / kMetricsFile);
  } catch (const Error& failure) {
    reject("--out: {}", failure.what());
  }
}

}  // namespace

void RunFolder::require_unused(const fs::path& path) {
  std::error_code unreadable;  // Claiming the folder will name the cause.
  require(!path.empty(), "--out must name a folder");
  require(!fs::exists(path, unreadable) || fs::is_directory(path, unreadable),
          "--out: {} is not a folder", path.string());
  for (const fs::path& sign :
       {path / kMetricsFile, path / kSummaryFile, model_folder(path), draft_of(path / kSummaryFile),
        draft_of(model_folder(path)), path / "checkpoints"}) {
    require(!fs::exists(fs::symlink_status(sign, unreadable)),
            "--out: {} already holds a run ({}); choose another folder, or remove this one",
            path.string(), sign.filename().string());
  }
}

RunFolder::RunFolder(fs::path path) : path_(std::move(path)), metrics_(claim(path_)) {}

RunFolder::~RunFolder() {
  std::error_code ignored;
  if (fs::is_empty(path_ / kMetricsFile, ignored)) fs::remove(path_ / kMetricsFile, ignored);
}

void RunFolder::log(const StepRecord& record) {
  // A number that is not finite is written as null.
  const StepReport& report = record.report;
  nlohmann::ordered_json line = {{"step", record.step},
                                 {"loss", report.loss()},
                                 {"grad_norm", report.grad_norm()},
                                 {"clip_factor", report.clip_factor()},
                                 {"lr", report.lr()},
                                 {"loss_scale", report.loss_scale()},
                                 {"skipped", report.skipped()},
                                 {"step_ms", 1e3 * record.seconds},
                                 {"tokens_per_s", report.count() / record.seconds}};
  if (report.skipped()) line["skip_cause"] = record.skip_cause;
  if (record.val_loss) line["val_loss"] = *record.val_loss;
  metrics_.write(to_text(line));
}

void RunFolder::write_summary(const std::string& json) {
  metrics_.sync();
  write_new_file(draft_of(path_ / kSummaryFile), json);
  publish(path_ / kSummaryFile);
}

}  // namespace lockstep
