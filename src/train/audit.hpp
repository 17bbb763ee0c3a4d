#pragma once

#include <string>
#include <vector>

#include "runtime/runtime.hpp"

namespace lockstep {

/// Some rank computes wrongly. All ranks throw it.
class AuditError : public Error {
 public:
  AuditError(const Runtime& runtime, Index step, std::vector<int> odd_ranks);

  const std::vector<int>& odd_ranks() const { return odd_ranks_; }

 private:
  std::vector<int> odd_ranks_;
};

/// Why sound ranks need not compute the same bits from one micro-batch; or nothing. Collective,
/// once the fast paths have been enabled.
std::string obstacle_to_audits(const Runtime& runtime, DType dtype);

}  // namespace lockstep
