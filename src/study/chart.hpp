#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

#include "core/index.hpp"

namespace lockstep {

/// For HTML's text and attributes alike.
std::string escaped(std::string_view text);

/// No two are the same.
std::string colour_number(Index number);

/// Lines and marks over two axes, as inline SVG.
struct Chart {
  struct Point {
    double x, y;
  };
  struct Series {
    enum class Style : std::uint8_t { line, dashes, dots, rings, crosses };

    /// Shown when the pointer rests on it.
    std::string name;
    std::string colour;
    Style style;
    /// Those that an axis cannot show are left out.
    std::vector<Point> points;
    /// It has no say in the range of y, and runs along the edge where it leaves that.
    bool is_outlier = false;
  };
  enum class Scale : std::uint8_t { linear, log10, log2 };

  bool has_points() const;
  /// Whether some point lies elsewhere than at that height.
  bool departs_from(double y) const;
  std::string svg() const;

  std::string x_label;
  Scale x_scale = Scale::linear;
  Scale y_scale = Scale::linear;
  std::vector<Series> series{};
  /// If given, they stand at x = 0, 1 and so on, in place of numbers.
  std::vector<std::string> categories{};
  double least_x_step = 0;
  /// The range of y ends here at the latest.
  double y_limit = std::numeric_limits<double>::infinity();
};

}  // namespace lockstep
