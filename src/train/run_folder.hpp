#pragma once

#include <filesystem>
#include <string>

#include "io/new_file.hpp"
#include "train/trainer.hpp"

namespace lockstep {

/// The files of one run, written by rank 0.
class RunFolder {
 public:
  /// Throws InputError if the path holds a run, or is no folder. Changes nothing.
  static void require_unused(const std::filesystem::path& path);
  static std::filesystem::path model_folder(const std::filesystem::path& path) {
    return path / "model";
  }

  /// Claims the folder. Of two jobs that race for it, one gets an InputError.
  explicit RunFolder(std::filesystem::path path);
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;
  /// Gives the folder up if no step was logged, so that the same command can be tried again.
  ~RunFolder();

  void log(const StepRecord& record);
  void write_summary(const std::string& json);

 private:
  std::filesystem::path path_;
  NewFile metrics_;
};

}  // namespace lockstep
