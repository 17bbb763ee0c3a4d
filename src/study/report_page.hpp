#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "study/study.hpp"

namespace lockstep {

/// Each report starts so.
inline constexpr std::string_view kReportOpening =
    R"(<!doctype html><meta name="generator" content="lockstep report">)";

enum class Abscissa : std::uint8_t { steps, tokens, flops, seconds };

/// One page of HTML, with no script and no reference to any other file. Throws InputError if a run
/// has not logged `x`.
std::string report_page(const Study& study, Abscissa x);

// Its sections, each of which is empty if it has nothing to show.

std::string run_section(const Study& study, Abscissa x);
std::string final_loss_section(const Study& study);

}  // namespace lockstep
