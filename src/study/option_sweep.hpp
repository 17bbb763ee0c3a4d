#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "study/launcher.hpp"
#include "study/run_log.hpp"

namespace lockstep {

inline constexpr const char* kSweepFile = "sweep.json";

/// One combination of the varied options.
struct SweepRun {
  /// Names without their dashes, and values as they were typed.
  std::vector<std::pair<std::string, std::string>> options;
  /// Of its folder, within the sweep's.
  std::string name;
  /// The other fields of its row; empty until it has run.
  Json result = Json::object();

  /// It has finished or diverged, and so is not to be run again.
  bool is_over() const;
  void take_result(const std::filesystem::path& folder, const RunOutcome& outcome);
};

/// A run of `train` for each combination of some options' values.
class OptionSweep {
 public:
  /// `varied` are as in lr=1e-3,3e-3, and `common` is for all runs. What is not among the `typed`
  /// arguments came from a file, and gives way. Throws InputError.
  OptionSweep(const std::vector<std::string>& varied, std::vector<std::string> common,
              std::span<const std::string> typed);

  /// Takes over an earlier sweep's results. Throws InputError if it had other common options.
  void take_up(const std::filesystem::path& file);
  /// The rows of such a file.
  static Json rows_in(const std::filesystem::path& file);

  std::vector<SweepRun>& runs() { return runs_; }
  std::vector<std::string> arguments_of(const SweepRun& run,
                                        const std::filesystem::path& folder) const;
  std::string json() const;
  std::string csv() const;

 private:
  std::vector<Json> rows() const;

  std::vector<std::string> common_;
  std::vector<SweepRun> runs_;
  /// Of an earlier sweep, for combinations that this one lacks.
  std::vector<Json> other_rows_;
};

}  // namespace lockstep
