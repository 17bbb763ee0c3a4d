#pragma once

#include <memory>

#include "optim/rules/muon_plan.hpp"
#include "optim/rules/update_rule.hpp"

namespace lockstep {

/// `dtype` is that of the iterations, in which matrices also travel.
Index muon_staging_bytes(const MuonPlan& plan, DType dtype);
std::unique_ptr<Updater> make_muon_updater(const UpdaterContext& context,
                                           const UpdatePlan& decision, const UpdateRule& rule,
                                           DType dtype);

}  // namespace lockstep
