#pragma once

#include <string>

#include "core/index.hpp"

// What this process is doing. It goes into messages, and to ranks that have waited too long for it.

namespace lockstep {

struct Activity {
  /// From 1, or 0 before the first.
  Index step;
  /// The operation in which a thread is waiting for other ranks, or null.
  const char* awaited;
  /// What SlowWork is under way, or null.
  const char* slow_work;
  /// Since the end of the last wait, or of the last piece of slow work.
  double quiet_seconds;
};

/// Safe in a signal handler.
Activity current_activity();
/// "at step 3"
std::string current_moment();

void note_step(Index step);
void note_progress();

class Waiting {
 public:
  explicit Waiting(const char* operation);
  Waiting(const Waiting&) = delete;
  Waiting& operator=(const Waiting&) = delete;
  ~Waiting();
};

/// Marks work of all ranks in which some may keep others waiting for long, such as a checkpoint.
/// That is no stall for as long as it makes progress.
class SlowWork {
 public:
  /// How many time-outs one piece of it may take, so that a dead disk still ends the job.
  static constexpr double kPatience = 10;

  explicit SlowWork(const char* name);
  SlowWork(const SlowWork&) = delete;
  SlowWork& operator=(const SlowWork&) = delete;
  ~SlowWork();

 private:
  const char* outer_;
};

}  // namespace lockstep
