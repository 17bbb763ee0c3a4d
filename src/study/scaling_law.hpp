#pragma once

#include <cmath>
#include <string>
#include <vector>

#include "study/run_log.hpp"

namespace lockstep {

/// loss = floor + factor * flops^-alpha
struct ScalingLaw {
  struct Point {
    std::string run;
    double flops;
    double loss;
  };

  double floor = 0;
  double factor = 0;
  double alpha = 0;
  /// The runs that no other beat with as little compute, by their compute.
  std::vector<Point> frontier{};

  double at(double flops) const { return floor + factor * std::pow(flops, -alpha); }
  double residual_of(const Point& point) const { return point.loss - at(point.flops); }
  double rms_residual() const;
  std::string describe() const;
  Json json() const;
};

/// By least squares on the frontier of the final validation losses, with a floor of 0 or more.
/// Throws InputError if the points are too few.
ScalingLaw fit_scaling_law(const std::vector<RunLog>& runs);

}  // namespace lockstep
