#pragma once

#include <sys/types.h>

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "core/file_descriptor.hpp"

namespace lockstep {

/// Runs a program from PATH with all its output in a new `log`, and returns its status as a shell
/// would give it. It is told to end if this process does.
int run_logged(const std::vector<std::string>& command, const std::filesystem::path& log);

/// A program from PATH that answers each line on its stdin with one on its stdout, and ends with
/// its input. It shares this one's stderr.
class Coprocess {
 public:
  explicit Coprocess(std::vector<std::string> command);
  Coprocess(const Coprocess&) = delete;
  Coprocess& operator=(const Coprocess&) = delete;
  ~Coprocess();

  std::string ask(std::string_view line);

 private:
  std::string name_;
  FileDescriptor socket_;
  pid_t child_ = 0;
};

}  // namespace lockstep
