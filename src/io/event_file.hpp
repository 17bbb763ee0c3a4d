#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "io/new_file.hpp"

namespace lockstep {

/// A new file of TensorBoard's events. Each is written at once, so that it can be watched live.
class EventFile {
 public:
  using Scalars = std::vector<std::pair<std::string, double>>;

  explicit EventFile(const std::filesystem::path& folder);

  /// Cuts the folder's files off at their first event of that step or a later one.
  static void drop_from(const std::filesystem::path& folder, Index step);

  void write(Index step, const Scalars& scalars);
  void write_text(Index step, std::string_view tag, std::string_view markdown);
  void sync() { file_.sync(); }

 private:
  void write_event(Index step, std::string_view content);

  NewFile file_;
};

}  // namespace lockstep
