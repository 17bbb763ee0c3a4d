#pragma once

#include <memory>
#include <string>
#include <vector>

#include "lockstep/context.hpp"
#include "optim/guard/result_ring.hpp"

namespace lockstep {

using detail::ReportSource;

/// What a StepReport needs, and keeps when its optimizer is gone.
struct detail::ReportSource {
  Context context;
  std::shared_ptr<const ResultRing> results;
  std::vector<std::string> names;
};

}  // namespace lockstep
