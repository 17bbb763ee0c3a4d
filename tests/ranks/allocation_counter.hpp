#pragma once

#include <atomic>

namespace lockstep::test {

/// Calls of operator new, on all threads.
extern std::atomic<long> allocations;

}  // namespace lockstep::test
