#pragma once

#include <cstddef>

#include "core/index.hpp"

// Device memory starts as NaN, ends at a guard page, and is never reused. It is mapped only while
// streams run, so the host crashes if it touches it.

namespace lockstep::emulation {

enum class Space : bool { device, pinned };

/// Null if the device's memory is used up.
void* allocate(Space space, Index bytes);
/// False if `data` is not the start of an allocation there.
bool release(Space space, void* data);
Index total_bytes();
Index free_bytes();

/// Whether one allocation holds the whole range.
bool holds(Space space, const void* data, Index bytes);
inline bool device_can_reach(const void* data, Index bytes) {
  return holds(Space::device, data, bytes) || holds(Space::pinned, data, bytes);
}

/// Of the GPU that was current when the memory was allocated, or -2 as CUDA has it.
int ordinal_of(const void* data);

/// For work on a stream: maps the allocation around `data`, if it is on the device; or all.
void map(const void* data);
void map_all();
/// Before the host goes on.
void unmap_all();

}  // namespace lockstep::emulation
