#pragma once

#include <cstdint>

#include "optim/verify/reference_math.hpp"

namespace lockstep::reference {

/// AdamW for the elements of one tensor. Each tolerance is a few roundings of the operands' summed
/// magnitudes: one relative to the result would cry wolf wherever they cancel.
class AdamWUpdate {
 public:
  /// `update` counts from 1.
  AdamWUpdate(const AdamW& options, std::uint64_t update);

  Expected m(double old_m, double gradient) const;
  Expected v(double old_v, double gradient) const;
  /// With AMSGrad, `new_v` is the largest so far.
  Expected master(double old_master, double new_m, double new_v) const;

 private:
  AdamW options_;
  double m_bias_;
  double v_bias_;
};

}  // namespace lockstep::reference
