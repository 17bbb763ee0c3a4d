#pragma once

#include "kernels/cpu/targets.hpp"

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <vector>

#include "doctor/kernel_trials.hpp"
#include "doctor/trial.hpp"
#include "kernels/backend.hpp"
#include "kernels/cpu/kernels.hpp"
#include "support/device.hpp"
#include "support/values.hpp"

namespace lockstep::test {

/// The one under test, with no fast path enabled; and another like it.
const Backend& backend();
Backend fresh_backend(const KernelOptions& options = {});

inline Stream& stream() { return backend().device->main_stream(); }
inline Trial new_trial() { return {*backend().device, stream()}; }

/// The stand-in for vdpbf16ps, and the instruction if this processor has it.
inline std::vector<cpu::Arithmetic> kinds_of_pairs() {
  std::vector kinds{cpu::Arithmetic::emulated_bf16_pairs};
  if (cpu::has_bf16_instructions()) kinds.push_back(cpu::Arithmetic::bf16_pairs);
  return kinds;
}

/// Calls `body` with every dtype: on the GPU, or on every instruction set that the CPU can run.
template <class Body>
void on_each_target(const Body& body) {
  const auto with_each_dtype = [&](const char* target) {
    for (const DType dtype : kAllDTypes) {
      SCOPED_TRACE(testing::Message() << target << ' ' << name_of(dtype));
      body(dtype);
    }
  };
  if (on_gpu()) return with_each_dtype("CUDA");
  for (const auto target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    EXPECT_EQ(cpu::instruction_set(), hwy::TargetName(target));
    with_each_dtype(hwy::TargetName(target));
  }
  hwy::SetSupportedTargetsForTest(0);
}

}  // namespace lockstep::test
