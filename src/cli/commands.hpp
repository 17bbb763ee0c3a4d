#pragma once

#include <span>
#include <string>

#include "cli/command_line.hpp"
#include "cli/console.hpp"
#include "comm/mpi/mpi_group.hpp"
#include "lockstep/world.hpp"

namespace lockstep {

/// A command as every rank was given it.
struct Invocation {
  /// All of MPI_COMM_WORLD.
  const HostGroup& world;
  Console& console;
  /// After the command's name.
  std::span<const std::string> arguments;

  /// False if all that was asked for is the help text, which it has printed. Collective.
  bool parse(CommandLine& options) const {
    std::optional<std::string> help;
    world.run_and_sync_errors([&] { help = options.parse(arguments); });
    if (help) console.result(*help);
    return !help;
  }

  /// Collective.
  World start(WorldOptions hardware) const {
    hardware.notify = console.notifier();
    World started(MPI_COMM_WORLD, hardware);
    world.set_timeout(hardware.timeout);
    return started;
  }
};

/// A command that runs as one plain process, and never starts MPI.
struct LoneInvocation {
  Console& console;
  std::span<const std::string> arguments;

  bool parse(CommandLine& options) const {
    const std::optional<std::string> help = options.parse(arguments);
    if (help) console.result(*help);
    return !help;
  }
};

void run_data(const LoneInvocation& call);
void run_scale(const LoneInvocation& call);
void run_sweep(const LoneInvocation& call);
void run_plan(const LoneInvocation& call);
void run_report(const LoneInvocation& call);

void run_train(const Invocation& call);
void run_eval(const Invocation& call);
void run_export(const Invocation& call);
void run_sample(const Invocation& call);
void run_doctor(const Invocation& call);
void run_bench_step(const Invocation& call);
void run_bench_save(const Invocation& call);

}  // namespace lockstep
