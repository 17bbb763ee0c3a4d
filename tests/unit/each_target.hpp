#pragma once

#include "kernels/cpu/targets.hpp"

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include "kernels/cpu/kernels.hpp"
#include "support/values.hpp"

namespace lockstep::test {

/// Calls `body` with every dtype, on every instruction set that this processor can run.
template <class Body>
void on_each_target(const Body& body) {
  for (const auto target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    EXPECT_EQ(cpu::instruction_set(), hwy::TargetName(target));
    for (const DType dtype : kAllDTypes) {
      SCOPED_TRACE(testing::Message() << hwy::TargetName(target) << ' ' << name_of(dtype));
      body(dtype);
    }
  }
  hwy::SetSupportedTargetsForTest(0);
}

}  // namespace lockstep::test
