#pragma once

#include <memory>
#include <utility>

#include "lockstep/step_report.hpp"
#include "lockstep/world.hpp"

// The library's way into its own public classes.

namespace lockstep {

struct detail::Access {
  static ContextState& state(const Context& context) { return *context.state_; }
  static Runtime& runtime(const World& world) { return *world.runtime_; }

  static Context context(std::shared_ptr<ContextState> state) { return Context(std::move(state)); }
  static StepReport report(std::shared_ptr<const ReportSource> source, Index ticket) {
    return {std::move(source), ticket};
  }
};

inline detail::ContextState& internals_of(const Context& context) {
  return detail::Access::state(context);
}
inline detail::Runtime& runtime_of(const World& world) { return detail::Access::runtime(world); }

}  // namespace lockstep
