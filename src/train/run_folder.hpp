#pragma once

#include <filesystem>
#include <string>

#include "io/held_folder.hpp"
#include "io/new_file.hpp"
#include "train/trainer.hpp"

namespace lockstep {

/// What is the same in each of a run's steps.
struct StepConstants {
  /// By each rank.
  double bytes_sent = 0;
  /// What the model's arithmetic would take at the devices' peak rate, if that is known.
  std::optional<double> ideal_seconds;
};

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

  /// For a new run, or with `resumed_after` for one whose later steps are to be logged again.
  RunFolder(std::filesystem::path path, std::optional<Index> resumed_after,
            std::string batch_log_line);
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;
  /// Gives the folder up if no step was logged, so that the same command can be tried again.
  ~RunFolder();

  /// Nothing may be written by name unless it is in place.
  const HeldFolder& held() const { return held_; }
  void log(const StepRecord& record, const StepConstants& constants);
  void sync_log() { metrics_.sync(); }
  void write_summary(const std::string& json);
  /// If an earlier job ended at this very point and its outputs are there, its summary; or nothing.
  std::string standing_summary(const RunTotals& totals, bool is_finished) const;

 private:
  void begin_log();

  std::filesystem::path path_;
  NewFile metrics_;
  HeldFolder held_;
  std::string batch_log_line_;
  bool has_logged_ = false;
};

}  // namespace lockstep
