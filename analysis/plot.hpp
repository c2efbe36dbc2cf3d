// Small line charts as SVG.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace scalekeeper::analysis {

struct Point {
  double x;
  double y;
};

struct Series {
  enum class Style : std::uint8_t {
    line,
    steps,    // Each value holds until the next.
    crosses,  // One mark for each point.
    ticks,    // One mark for each x, along the top edge.
  };

  std::string label;  // Empty: not in the legend.
  std::string colour;
  Style style = Style::line;
  std::vector<Point> points{};  // Those that are not finite are left out.
};

enum class YAxis : std::uint8_t {
  linear,
  powers_of_two,  // The values are base-2 exponents, and so are the labels.
  decades,        // The values are base-10 logarithms, and the labels are plain numbers.
};

struct Panel {
  std::string title;
  YAxis y_axis = YAxis::linear;
  std::vector<Series> series{};
  std::string x_label = "step";
  bool shares_x = false;  // Its x axis also covers the other panels that set this.
};

// The picture's size does not grow with the number of points. Titles and labels stay text.
std::string render_svg(const std::vector<Panel>& panels, int columns);

}  // namespace scalekeeper::analysis
