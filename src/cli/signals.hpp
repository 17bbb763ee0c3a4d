#pragma once

#include <cstdint>

namespace lockstep {

/// From the mildest.
enum class StopSignal : std::uint8_t { none, sigusr1, sigint, sigterm };

const char* name_of(StopSignal signal);

/// From now on SIGUSR1 only shows in stop_signal(), a closed pipe does not end a run, and a data
/// file that shrinks ends it with a message.
void catch_signals();
/// The same for the first SIGTERM or SIGINT. A second one ends the process.
void catch_termination();
StopSignal stop_signal();

/// When a rank dies, the launcher ends the others by SIGTERM, and names that rank. This one then
/// adds the step and the operation.
void report_termination();

}  // namespace lockstep
