#pragma once

#include <filesystem>
#include <string>

#include "io/held_folder.hpp"
#include "io/new_file.hpp"
#include "train/metrics.hpp"

namespace lockstep {

inline constexpr const char* kSummaryFile = "summary.json";
inline constexpr const char* kSettingsFile = "settings.json";

/// The files of one run that rank 0 writes. The lock on its checkpoints guards them too.
class RunFolder {
 public:
  /// Throws InputError if the path is no folder, or holds a run that this one would overwrite.
  /// Changes nothing.
  static void require_usable(const std::filesystem::path& path, bool resume);
  static std::filesystem::path model_folder(const std::filesystem::path& path) {
    return path / "model";
  }
  static std::filesystem::path adapter_folder(const std::filesystem::path& path) {
    return path / "adapter";
  }
  static std::filesystem::path metrics_file(const std::filesystem::path& path);
  static std::filesystem::path checkpoint_folder(const std::filesystem::path& path) {
    return path / "checkpoints";
  }

  /// With --resume, the steps after `start` are to be logged again. `settings` are JSON.
  RunFolder(const TrainPlan& plan, const RunTotals& start, std::string settings);
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;
  /// Gives the folder up if no step was logged, so that the same command can be tried again.
  ~RunFolder();

  /// Nothing may be written by name unless it is in place.
  const HeldFolder& held() const { return held_; }
  /// A step that has no `report` is the one before the first.
  void log(const nlohmann::ordered_json& metrics, const StepReport* report);
  void sync_log();
  void write_summary(const std::string& json);
  /// If an earlier job ended at this very point and its outputs are there, its summary; or nothing.
  std::string standing_summary(const RunTotals& totals, bool is_finished) const;

 private:
  void begin_log(Index step);

  std::filesystem::path path_;
  NewFile metrics_;
  HeldFolder held_;
  std::string batch_log_line_;
  std::string settings_;
  bool wants_events_;
  LayerNorms layer_norms_;
  std::optional<EventFile> events_;
  bool has_logged_ = false;
};

}  // namespace lockstep
