#pragma once

#include <string>
#include <vector>

#include "cli/command_line.hpp"
#include "model/tuning.hpp"

namespace lockstep {

/// The options of LoRA and dropout. It must stay where it is until they have been parsed.
class TuningOptions {
 public:
  void add_to(CommandLine& options);
  /// Throws InputError.
  Tuning parsed() const;

 private:
  Tuning tuning_;
  std::vector<std::string> targets_;
  std::string dropout_;
};

}  // namespace lockstep
