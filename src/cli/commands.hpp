#pragma once

#include <span>
#include <string>

#include "cli/command_line.hpp"
#include "cli/console.hpp"
#include "comm/world.hpp"

namespace lockstep {

/// A command as every rank was given it.
struct Invocation {
  World& world;
  Console& console;
  /// After the command's name.
  std::span<const std::string> arguments;

  /// False if all that was asked for is the help text, which it has printed. Collective.
  bool parse(CommandLine& options) const {
    std::optional<std::string> help;
    world.together([&] { help = options.parse(arguments); });
    if (help) console.result(*help);
    return !help;
  }
};

void run_train(const Invocation& call);
void run_eval(const Invocation& call);
void run_sample(const Invocation& call);
void run_doctor(const Invocation& call);
void run_bench_step(const Invocation& call);

}  // namespace lockstep
