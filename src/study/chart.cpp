#include "study/chart.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <span>

namespace lockstep {
namespace {

using Point = Chart::Point;
using Style = Chart::Series::Style;

// In the picture's own units.
constexpr double kLeft = 64;
constexpr double kRight = 540;
constexpr double kTop = 12;
constexpr double kBottom = 250;

class Axis {
 public:
  Axis(Chart::Scale scale, double from, double to) : scale_(scale), from_(from), to_(to) {}

  bool can_show(double value) const { return std::abs(along(value)) < 1e300; }

  void take_in(double value) {
    low_ = std::min(low_, along(value));
    high_ = std::max(high_, along(value));
  }

  /// Widens the range to round numbers, which it returns.
  std::vector<double> settle(double least_step) {
    if (low_ > high_) low_ = high_ = 0;
    if (high_ - low_ <= 1e-5 * std::abs(high_)) {
      const double margin =
          scale_ == Chart::Scale::linear ? std::max(std::abs(high_) / 10, 1e-3) : 1;
      low_ -= margin;
      high_ += margin;
    }
    const double rough =
        std::max((high_ - low_) / 6, scale_ == Chart::Scale::linear ? least_step : 1);
    double step = std::pow(10, std::floor(std::log10(rough)));
    for (const double factor : {2.0, 2.5, 2.0}) step *= step < rough ? factor : 1;
    low_ = std::floor(low_ / step) * step;
    high_ = std::ceil(high_ / step) * step;
    std::vector<double> ticks;
    for (Index index = 0; index <= std::llround((high_ - low_) / step); ++index) {
      const double tick = (std::round(low_ / step) + static_cast<double>(index)) * step;
      ticks.push_back(scale_ == Chart::Scale::linear ? tick : std::pow(base(), tick));
    }
    return ticks;
  }

  double place_of(double value) const {
    return std::lerp(from_, to_, (along(value) - low_) / (high_ - low_));
  }

 private:
  double base() const { return scale_ == Chart::Scale::log2 ? 2 : 10; }
  double along(double value) const {
    if (scale_ == Chart::Scale::linear) return value;
    return scale_ == Chart::Scale::log2 ? std::log2(value) : std::log10(value);
  }

  Chart::Scale scale_;
  double from_;
  double to_;
  double low_ = std::numeric_limits<double>::infinity();
  double high_ = -low_;
};

/// The lowest and highest of each column of the picture, so that no spike is lost in a long run.
std::vector<Point> thinned(std::span<const Point> places) {
  std::vector<Point> kept;
  while (!places.empty()) {
    const auto is_further = [&](Point place) {
      return std::floor(place.x) != std::floor(places.front().x);
    };
    const auto column = places.first(std::ranges::find_if(places, is_further) - places.begin());
    const auto [low, high] = std::ranges::minmax_element(column, {}, &Point::y);
    kept.push_back(*std::min(low, high));
    if (low != high) kept.push_back(*std::max(low, high));
    places = places.subspan(column.size());
  }
  return kept;
}

std::string drawing_of(const Chart::Series& series, const std::vector<Point>& places) {
  // A line needs two points to be seen.
  const Style style =
      series.style == Style::line && places.size() == 1 ? Style::dots : series.style;
  std::string path;
  for (const auto& [x, y] : thinned(places)) {
    const bool joins = !path.empty() && (style == Style::line || style == Style::dashes);
    path += fmt::format("{}{:.1f} {:.1f}", joins ? 'L' : 'M', x, y);
    if (style == Style::crosses) path += "m-4 -4l8 8m0 -8l-8 8";
    if (style == Style::dots || style == Style::rings)
      path += "m-3.5 0a3.5 3.5 0 0 0 7 0a3.5 3.5 0 0 0 -7 0";
  }
  if (path.empty()) return {};
  return fmt::format(
      R"(<path class="series{}" d="{}" stroke="{}" fill="{}"{}><title>{}</title></path>)",
      style == Style::crosses ? " cross" : "", path, series.colour,
      style == Style::dots ? series.colour : "none",
      style == Style::dashes ? R"( stroke-dasharray="6 4")" : "", escaped(series.name));
}

}  // namespace

std::string escaped(std::string_view text) {
  std::string safe;
  for (const char letter : text) {
    const bool is_markup = std::string_view("&<>\"'").find(letter) != std::string_view::npos;
    safe += is_markup ? fmt::format("&#{};", int{letter}) : std::string(1, letter);
  }
  return safe;
}

std::string_view colour_number(Index number) {
  // Okabe and Ito's, which the colour-blind can tell apart, and two greys.
  constexpr std::array kColours{"#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00",
                                "#56b4e9", "#f0e442", "#666666", "#bbbbbb"};
  return kColours[number % std::ssize(kColours)];
}

std::string Chart::svg() const {
  Axis across(x_scale, kLeft, kRight);
  Axis up(y_scale, kBottom, kTop);
  const auto for_each_shown = [&](const Series& one, const auto& use) {
    for (const Point& point : one.points) {
      if (across.can_show(point.x) && up.can_show(point.y)) use(point);
    }
  };
  for (const Series& one : series) {
    for_each_shown(one, [&](Point point) {
      across.take_in(point.x);
      up.take_in(point.y);
    });
  }

  std::string text = R"(<svg viewBox="0 0 570 290" role="img">)";
  for (const double tick : across.settle(1)) {
    text += fmt::format(
        R"(<path class="grid" d="M{0:.1f} {1}V{2}"/><text x="{0:.1f}" y="{3}" text-anchor="middle">{4:.7g}</text>)",
        across.place_of(tick), kTop, kBottom, kBottom + 16, tick);
  }
  for (const double tick : up.settle(0)) {
    text += fmt::format(
        R"(<path class="grid" d="M{1} {0:.1f}H{2}"/><text x="{3}" y="{0:.1f}" dy="4" text-anchor="end">{4:.{5}g}</text>)",
        up.place_of(tick), kLeft, kRight, kLeft - 6, tick,
        std::abs(tick) < 1e6 && std::abs(tick) > 1e-3 ? 6 : 3);
  }
  text += fmt::format(R"(<text x="{}" y="{}" text-anchor="middle">{}</text>)", (kLeft + kRight) / 2,
                      kBottom + 34, escaped(x_label));
  for (const Series& one : series) {
    std::vector<Point> places;
    for_each_shown(one, [&](Point point) {
      places.push_back({across.place_of(point.x), up.place_of(point.y)});
    });
    text += drawing_of(one, places);
  }
  return text + "</svg>";
}

}  // namespace lockstep
