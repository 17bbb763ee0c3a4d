#pragma once

#include "cli/command_line.hpp"
#include "study/launcher.hpp"
#include "study/report_page.hpp"

// The options that scale, sweep and report share.

namespace lockstep {

inline void add_launcher_options(CommandLine& options, Launcher& launcher) {
  constexpr Choices<bool, 2> kLaunchers{{{"mpirun", false}, {"srun", true}}};
  options.add("--launcher", launcher.by_srun, kLaunchers, "What starts the ranks");
  options.add("--launcher-options", launcher.options,
              "More for it, as in --launcher-options='--hostfile H'");
}

inline void add_report_options(CommandLine& options, Abscissa& x, bool& fits) {
  constexpr Choices<Abscissa, 4> kAbscissas{{{"steps", Abscissa::steps},
                                             {"tokens", Abscissa::tokens},
                                             {"flops", Abscissa::flops},
                                             {"seconds", Abscissa::seconds}}};
  options.add("--x", x, kAbscissas, "What the report's curves are plotted against");
  options.add_flag("--fit", fits, "Fit loss = E + A x compute^-alpha to the best runs");
}

}  // namespace lockstep
