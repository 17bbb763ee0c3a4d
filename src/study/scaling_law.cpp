#include "study/scaling_law.hpp"

#include <algorithm>
#include <utility>

#include "core/error.hpp"

namespace lockstep {
namespace {

std::vector<ScalingLaw::Point> frontier_of(const std::vector<RunLog>& runs) {
  std::vector<ScalingLaw::Point> points;
  for (const RunLog& run : runs) {
    if (run.final_loss() > 0 && run.steps.back().flops > 0 && !run.has_diverged())
      points.push_back({run.name, run.steps.back().flops, run.final_loss()});
  }
  std::ranges::sort(points, {},
                    [](const auto& point) { return std::pair(point.flops, point.loss); });
  std::vector<ScalingLaw::Point> frontier;
  for (const ScalingLaw::Point& point : points) {
    if (frontier.empty() || point.loss < frontier.back().loss) frontier.push_back(point);
  }
  return frontier;
}

/// With alpha fixed, the law is a straight line in flops^-alpha. Returns its error.
double fit_line(ScalingLaw& law, double alpha) {
  const double least = law.frontier.front().flops;
  const auto count = static_cast<double>(law.frontier.size());
  double x = 0;
  double y = 0;
  double xx = 0;
  double xy = 0;
  for (const auto& [run, flops, loss] : law.frontier) {
    const double power = std::pow(flops / least, -alpha);
    x += power;
    y += loss;
    xx += power * power;
    xy += power * loss;
  }
  const double free_slope = (count * xy - x * y) / (count * xx - x * x);
  law.floor = std::max(0.0, (y - free_slope * x) / count);
  law.factor = (xy - law.floor * x) / xx * std::pow(least, alpha);
  law.alpha = alpha;
  return law.rms_residual();
}

}  // namespace

double ScalingLaw::rms_residual() const {
  double squares = 0;
  for (const Point& point : frontier) squares += std::pow(residual_of(point), 2);
  return std::sqrt(squares / static_cast<double>(frontier.size()));
}

std::string ScalingLaw::describe() const {
  return fmt::format(
      "loss = {:.4g} + {:.4g} x compute^-{:.4g}, from {} runs on the frontier, with a "
      "root-mean-square residual of {:.2g}",
      floor, factor, alpha, frontier.size(), rms_residual());
}

Json ScalingLaw::json() const {
  Json points = Json::array();
  for (const Point& point : frontier)
    points.push_back({{"run", point.run},
                      {"flops", point.flops},
                      {"loss", point.loss},
                      {"residual", residual_of(point)}});
  return {{"E", floor}, {"A", factor}, {"alpha", alpha}, {"points", points}};
}

ScalingLaw fit_scaling_law(const std::vector<RunLog>& runs) {
  // Three would fit any law exactly.
  constexpr std::size_t kFewestPoints = 4;
  constexpr double kLeastSpan = 2;
  ScalingLaw law{.frontier = frontier_of(runs)};
  require(law.frontier.size() >= kFewestPoints,
          "--fit: too few points. It needs {} runs on the frontier, each with a final validation "
          "loss below that of every run with less compute, and there are {}",
          kFewestPoints, law.frontier.size());
  require(law.frontier.back().flops >= kLeastSpan * law.frontier.front().flops,
          "--fit: the frontier spans less than a factor of {} in compute", kLeastSpan);

  // A grid over the logarithm of alpha, and then finer ones around its best point.
  constexpr int kGrid = 40;
  double low = std::log(1e-3);
  double high = std::log(4.0);
  for (int round = 0; round < 8; ++round) {
    const double spacing = (high - low) / kGrid;
    std::pair best{HUGE_VAL, low};
    for (int i = 0; i <= kGrid; ++i)
      best = std::min(best, {fit_line(law, std::exp(low + i * spacing)), low + i * spacing});
    low = std::max(low, best.second - spacing);
    high = std::min(high, best.second + spacing);
  }
  fit_line(law, std::exp((low + high) / 2));
  return law;
}

}  // namespace lockstep
