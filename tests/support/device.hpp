#pragma once

#include "core/device.hpp"

namespace lockstep::test {

/// Whether LOCKSTEP_TEST_DEVICE is "cuda", which is a real GPU or the emulation, by the program.
bool on_gpu();

/// LOCKSTEP_TEST_ZERO, or 1: the stage of the tests that name none.
int zero_under_test();

/// Holds a stream up, to expose whoever fails to wait for it.
void delay(Stream& stream);

}  // namespace lockstep::test
