#include "comm/job.hpp"

#include "comm/activity.hpp"

namespace lockstep {

RankStatus Job::own_status() const {
  const Activity activity = current_activity();
  const bool is_waiting = activity.awaited != nullptr;
  const double longest_quiet = (is_waiting ? 1 : SlowWork::kPatience) * timeout();
  if (activity.slow_work != nullptr && activity.quiet_seconds < longest_quiet)
    return RankStatus::working;
  return is_waiting ? RankStatus::waiting : RankStatus::elsewhere;
}

}  // namespace lockstep
