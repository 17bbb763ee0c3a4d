#pragma once

#include <cstddef>

// Tells ThreadSanitizer, in a program that has it, which emulated threads are ordered. A switch of
// fiber orders nothing; a launch and a barrier do. LOCKSTEP_RACES says what to look for:
//
// - threads: races within a block. Each thread is one to the sanitizer, and blocks are in order.
// - blocks: races between blocks. Each block is one thread to the sanitizer.
//
// One run cannot look for both, since all blocks take turns with the same shared memory.

namespace lockstep::emulation::races {

/// Which of the sanitizer's threads runs this one of the current block; or 0 without a sanitizer.
/// Two that differ must not use the same stack.
unsigned identity_of(unsigned thread);
inline constexpr unsigned kIdentities = 1024;

// For the host.
void begin_grid();
void begin_block();
void end_block();
void end_grid();

// Just before a switch of fiber.
void enter(unsigned thread);
void leave();

// For a kernel's thread.
void begin_thread();
void end_thread();
/// Around the block's barrier of that number.
void arrive_at_barrier(unsigned number);
void pass_barrier(unsigned number);

}  // namespace lockstep::emulation::races
