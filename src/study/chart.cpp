#include "study/chart.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <iterator>
#include <limits>
#include <span>

#include "core/host.hpp"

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

  bool is_empty() const { return low_ > high_; }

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
    return std::lerp(from_, to_, std::clamp((along(value) - low_) / (high_ - low_), 0.0, 1.0));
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

std::string label_for(double tick, Chart::Scale scale) {
  if (scale == Chart::Scale::linear && tick >= 1e5) return abbreviated(tick);
  return fmt::format("{:.7g}", tick);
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

std::string y_tick(double value, double place) {
  return fmt::format(
      R"(<path class="grid" d="M{1} {0:.1f}H{2}"/><text x="{3}" y="{0:.1f}" dy="4" text-anchor="end">{4:.{5}g}</text>)",
      place, kLeft, kRight, kLeft - 6, value,
      std::abs(value) < 1e6 && std::abs(value) > 1e-3 ? 6 : 3);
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

std::string colour_number(Index number) {
  // The first are Okabe and Ito's, which the colour-blind can tell apart.
  constexpr std::array kColours{"#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00",
                                "#56b4e9", "#d6c800", "#666666", "#bbbbbb", "#000000",
                                "#7b2fbe", "#8c510a", "#e6194b", "#7fd13b", "#000f9c",
                                "#ff9d9a", "#005a32", "#f032e6", "#17d9c8", "#800026"};
  if (number < std::ssize(kColours)) return kColours[number];
  constexpr double kGoldenAngle = 137.508;
  return fmt::format("hsl({:.2f} 65% {}%)",
                     std::fmod(kGoldenAngle * static_cast<double>(number), 360),
                     30 + number % 3 * 15);
}

bool Chart::has_points() const { return departs_from(std::numeric_limits<double>::infinity()); }

bool Chart::departs_from(double y) const {
  const Axis up(y_scale, 0, 1);
  return std::ranges::any_of(series, [&](const Series& one) {
    return std::ranges::any_of(one.points,
                               [&](Point point) { return up.can_show(point.y) && point.y != y; });
  });
}

std::string Chart::svg() const {
  Axis across(x_scale, kLeft, kRight);
  Axis up(y_scale, kBottom, kTop);
  const auto shown_of = [&](const Series& one) {
    std::vector<Point> shown;
    std::ranges::copy_if(one.points, std::back_inserter(shown), [&](Point point) {
      return across.can_show(point.x) && up.can_show(point.y);
    });
    return shown;
  };
  for (const bool is_outlier : {false, true}) {
    const bool counts = !is_outlier || up.is_empty();
    for (const Series& one : series) {
      for (const Point point : shown_of(one)) {
        across.take_in(point.x);
        if (counts && one.is_outlier == is_outlier) up.take_in(std::min(point.y, y_limit));
      }
    }
  }

  std::string text = R"(<svg viewBox="0 0 570 290" role="img">)";
  const auto add_x_tick = [&](double x, const std::string& label) {
    text += fmt::format(
        R"(<path class="grid" d="M{0:.1f} {1}V{2}"/><text x="{0:.1f}" y="{3}" text-anchor="middle">{4}</text>)",
        across.place_of(x), kTop, kBottom, kBottom + 16, escaped(label));
  };
  if (categories.empty()) {
    for (const double tick : across.settle(least_x_step))
      add_x_tick(tick, label_for(tick, x_scale));
  } else {
    across.take_in(-0.5);
    across.take_in(static_cast<double>(categories.size()) - 0.5);
    for (double x = 0; const std::string& name : categories) add_x_tick(x++, name);
  }
  for (const double tick : up.settle(0)) text += y_tick(tick, up.place_of(tick));
  text += fmt::format(R"(<text x="{}" y="{}" text-anchor="middle">{}</text>)", (kLeft + kRight) / 2,
                      kBottom + 34, escaped(x_label));
  for (const Series& one : series) {
    std::vector<Point> places = shown_of(one);
    std::ranges::transform(places, places.begin(), [&](Point point) {
      return Point{across.place_of(point.x), up.place_of(point.y)};
    });
    text += drawing_of(one, places);
  }
  return text + "</svg>";
}

}  // namespace lockstep
