#pragma once

#include <string>
#include <vector>

#include "lockstep/options.hpp"
#include "lockstep/parameter.hpp"
#include "optim/layout/param_layout.hpp"
#include "runtime/runtime.hpp"

// What comes before an optimizer exists. None of it communicates, or allocates on the device.

namespace lockstep {

/// Throws an InputError for whatever is wrong with the options or the parameters.
ParamLayout plan_layout(const Runtime& runtime, const std::vector<Parameter>& parameters,
                        const Options& options);

MemoryNeed memory_need(const ParamLayout& layout, const Options& options);

/// For state that does not fit beside `other_bytes`: the start of a cure, which names the lowest
/// ZeRO stage at which it would; or nothing.
std::string stage_that_fits(const Runtime& runtime, const std::vector<Parameter>& parameters,
                            Options options, double other_bytes);

}  // namespace lockstep
