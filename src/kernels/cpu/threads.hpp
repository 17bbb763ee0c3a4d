#pragma once

#include <algorithm>

#include "core/index.hpp"

namespace lockstep::cpu {

void run_tasks(int threads, Index count, void (*call)(const void*, Index), const void* body);

/// Calls body(0) to body(count - 1) on up to `threads` threads. For results that do not depend on
/// the thread count, give each output one task.
template <class Body>
void parallel_for(int threads, Index count, const Body& body) {
  run_tasks(
      threads, count, [](const void* f, Index task) { (*static_cast<const Body*>(f))(task); },
      &body);
}

/// Calls `body` on pieces of [0, count), each of `grain` items but the last.
template <class Body>
void parallel_ranges(int threads, Index count, Index grain, const Body& body) {
  parallel_for(threads, ceil_div(count, grain),
               [&](Index task) { body(piece_of({0, count}, grain, task)); });
}

/// Enough work to outweigh handing it to a thread.
inline constexpr Index kElementsPerTask = 16384;
inline constexpr Index kBlocksPerTask = 4;

inline Index rows_per_task(Index cols) { return std::max<Index>(1, kElementsPerTask / cols); }

/// The calling thread's work space, valid until its next call. It only ever grows.
float* thread_scratch(Index floats);

}  // namespace lockstep::cpu
