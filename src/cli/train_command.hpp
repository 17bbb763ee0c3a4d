#pragma once

#include <optional>

#include "cli/commands.hpp"
#include "train/train_settings.hpp"

namespace lockstep {

/// What `lockstep train` has been asked.
struct TrainCommand {
  TrainSettings settings;
  WorldOptions hardware{.device = DeviceChoice::automatic};
  bool json = false;
  /// For the checkpoints: the options that belong to the run and not to one job, with absolute
  /// paths.
  GivenOptions lasting;
  /// That of the checkpoint to go on from, or nothing. It has not been verified.
  std::string last_record;
};

/// The arguments alone, with all of them in `lasting`. Nothing, for --help.
std::optional<TrainCommand> parse_train_options(const LoneInvocation& call);

/// Collective. A resume without --data takes the checkpoint's options for those that are not given.
/// Nothing, if all that was asked for is the help text.
std::optional<TrainCommand> parse_train_command(const Invocation& call);

}  // namespace lockstep
