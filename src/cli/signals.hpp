#pragma once

namespace lockstep {

/// From now on SIGUSR1 only shows in has_stop_signal(), and a closed pipe does not end a run.
void catch_signals();
bool has_stop_signal();

/// When a rank dies, the launcher ends the others by SIGTERM, and names that rank. This one then
/// adds the step and the operation.
void report_termination();

}  // namespace lockstep
