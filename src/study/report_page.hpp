#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "study/sweep.hpp"

namespace lockstep {

/// Each report starts so.
inline constexpr std::string_view kReportOpening =
    R"(<!doctype html><meta name="generator" content="lockstep report">)";

struct NamedSweep {
  std::string name;
  Sweep sweep;
};

/// One page of HTML, with no script and no reference to any other file.
std::string report_page(const std::vector<RunLog>& runs, const std::vector<NamedSweep>& sweeps);

}  // namespace lockstep
