#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/index.hpp"

namespace lockstep {

/// For HTML's text and attributes alike.
std::string escaped(std::string_view text);

std::string_view colour_number(Index number);

/// Lines and marks over two axes, as inline SVG.
struct Chart {
  struct Point {
    double x, y;
  };
  struct Series {
    enum class Style : std::uint8_t { line, dashes, dots, rings, crosses };

    /// Shown when the pointer rests on it.
    std::string name;
    std::string_view colour;
    Style style;
    /// Those that an axis cannot show are left out.
    std::vector<Point> points;
  };
  enum class Scale : std::uint8_t { linear, log10, log2 };

  std::string svg() const;

  std::string x_label;
  Scale x_scale = Scale::linear;
  Scale y_scale = Scale::linear;
  std::vector<Series> series{};
};

}  // namespace lockstep
