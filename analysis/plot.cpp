#include "analysis/plot.hpp"

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>
#include <cmath>
#include <set>
#include <utility>

#include "analysis/text.hpp"

namespace scalekeeper::analysis {
namespace {

constexpr double picture_width = 1080;
constexpr double panel_height = 230;
constexpr double legend_height = 34;
constexpr double left = 62;
constexpr double right = 22;
constexpr double top = 26;
constexpr double bottom = 40;

std::string xml(std::string_view text) {
  std::string safe = printable(text);
  boost::replace_all(safe, "&", "&amp;");
  boost::replace_all(safe, "<", "&lt;");
  boost::replace_all(safe, ">", "&gt;");
  return safe;
}

bool drawable(double value) { return std::abs(value) < 1e300; }

struct Axis {
  double low = INFINITY;
  double high = -INFINITY;
  double from = 0;  // In pixels.
  double to = 0;

  void cover(double value) {
    if (!drawable(value)) return;
    low = std::min(low, value);
    high = std::max(high, value);
  }

  void place(double first_pixel, double last_pixel, double padding) {
    if (low > high) low = high = 0;
    const bool flat = high - low <= 1e-9 * std::max(std::abs(high), 1e-200);
    const double room = flat ? std::max(1.0, std::abs(high) / 2) : (high - low) * padding;
    low -= room;
    high += room;
    from = first_pixel;
    to = last_pixel;
  }

  [[nodiscard]] double pixel(double value) const {
    return from + ((value - low) / (high - low) * (to - from));
  }

  [[nodiscard]] std::vector<double> ticks(bool whole) const {
    const double rough = (high - low) / 6;
    const double unit = std::pow(10, std::floor(std::log10(rough)));
    const double stride = std::max(unit * (rough > 5 * unit   ? 10
                                           : rough > 2 * unit ? 5
                                                              : 2),
                                   whole ? 1.0 : 0.0);
    std::vector<double> all;
    for (double n = std::ceil(low / stride); n * stride <= high; ++n)
      all.push_back((n * stride) + 0.0);
    return all;
  }
};

// Round numbers on an axis of logarithms: evenly spaced within one decade, then 1, 2 and 5 times
// a power of ten, and then the powers alone.
std::vector<double> decade_ticks(const Axis& axis) {
  const double decades = axis.high - axis.low;
  if (decades > 2.5) return axis.ticks(/*whole=*/true);
  std::vector<double> ticks;
  if (decades < 1 && std::abs(axis.high) < 100) {
    for (const double value :
         Axis{std::pow(10, axis.low), std::pow(10, axis.high)}.ticks(/*whole=*/false))
      ticks.push_back(std::log10(value));
    return ticks;
  }
  for (int decade = static_cast<int>(std::floor(axis.low)); decade <= axis.high; ++decade) {
    for (const double digit : {1, 2, 5}) {
      const double tick = decade + std::log10(digit);
      if (tick >= axis.low && tick <= axis.high) ticks.push_back(tick);
    }
  }
  return ticks;
}

std::vector<std::pair<double, std::string>> labelled_ticks(const Axis& axis, YAxis kind) {
  std::vector<std::pair<double, std::string>> all;
  for (const double tick :
       kind == YAxis::decades ? decade_ticks(axis) : axis.ticks(kind == YAxis::powers_of_two)) {
    all.emplace_back(tick, fmt::format("{}{:.6g}", kind == YAxis::powers_of_two ? "2^" : "",
                                       kind == YAxis::decades ? std::pow(10, tick) : tick));
  }
  return all;
}

// Of the points in one column of pixels, only the first, lowest, highest and last are kept.
std::string trace_path(const Series& series, const Axis& x, const Axis& y) {
  std::string path;
  long column = -1;
  double last = 0;
  std::pair<double, double> span;
  const auto close_column = [&] {
    if (span.second - span.first > 0.2)
      path += fmt::format("V{:.1f}V{:.1f}V{:.1f}", span.first, span.second, last);
  };
  for (const Point& point : series.points) {
    if (!drawable(point.x) || !drawable(point.y)) continue;
    const double height = y.pixel(point.y);
    if (const long next = std::lround(x.pixel(point.x)); next > column) {
      close_column();
      path += path.empty()                           ? fmt::format("M{} {:.1f}h0.1", next, height)
              : series.style == Series::Style::steps ? fmt::format("H{}V{:.1f}", next, height)
                                                     : fmt::format("L{} {:.1f}", next, height);
      column = next;
      span = {height, height};
    }
    span = {std::min(span.first, height), std::max(span.second, height)};
    last = height;
  }
  close_column();
  return path;
}

std::string mark_path(const Series& series, const Axis& x, const Axis& y) {
  const bool ticks = series.style == Series::Style::ticks;
  std::set<std::pair<long, long>> marks;
  for (const Point& point : series.points) {
    if (!drawable(point.x) || !(ticks || drawable(point.y))) continue;
    marks.emplace(std::lround(x.pixel(point.x)), std::lround(ticks ? y.to : y.pixel(point.y)));
  }
  std::string path;
  for (const auto& [column, row] : marks)
    path += fmt::format("M{} {}{}", column, row, ticks ? "v9" : "m-3-3l6 6m0-6l-6 6");
  return path;
}

std::string stroke(const std::string& path, const std::string& colour, double width) {
  return fmt::format(
      R"(<path d="{}" stroke="{}" stroke-width="{}" fill="none" stroke-linecap="round"/>)"
      "\n",
      path, colour, width);
}

std::string label(double x, double y, std::string_view anchor, const std::string& markup) {
  return fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}">{}</text>)"
                     "\n",
                     x, y, anchor, markup);
}

void cover(const Panel& panel, Axis& axis, double Point::* coordinate) {
  for (const Series& series : panel.series) {
    if (coordinate == &Point::y && series.style == Series::Style::ticks) continue;
    for (const Point& point : series.points) axis.cover(point.*coordinate);
  }
}

std::string draw(const Panel& panel, Axis x, double width) {
  Axis y;
  cover(panel, x, &Point::x);
  cover(panel, y, &Point::y);
  x.place(left, width - right, 0.01);
  y.place(panel_height - bottom, top, 0.08);

  std::string svg = label(left, top - 9, "start",
                          R"(<tspan font-weight="bold">)" + xml(panel.title) + "</tspan>");
  for (const auto& [tick, text] : labelled_ticks(y, panel.y_axis)) {
    svg += stroke(fmt::format("M{} {:.1f}H{}", x.from, y.pixel(tick), x.to), "#e4e4e4", 1);
    svg += label(left - 6, y.pixel(tick) + 4, "end", text);
  }
  for (const double tick : x.ticks(/*whole=*/true))
    svg += label(x.pixel(tick), y.from + 15, "middle", fmt::format("{:.10g}", tick));
  svg += label((x.from + x.to) / 2, y.from + 30, "middle", xml(panel.x_label));
  svg += stroke(fmt::format("M{} {}V{}H{}", x.from, y.to, y.from, x.to), "#555", 1);
  for (const Series& series : panel.series) {
    const bool joined = series.style == Series::Style::line || series.style == Series::Style::steps;
    svg += stroke(joined ? trace_path(series, x, y) : mark_path(series, x, y), series.colour,
                  series.style == Series::Style::line ? 1 : 1.6);
  }
  return svg;
}

std::string legend(const std::vector<Panel>& panels) {
  std::string svg;
  std::set<std::string> seen;
  double x = left;
  for (const Panel& panel : panels) {
    for (const Series& series : panel.series) {
      if (series.label.empty() || series.points.empty() || !seen.insert(series.label).second)
        continue;
      const char* sample = series.style == Series::Style::crosses ? "m6-3l6 6m0-6l-6 6"
                           : series.style == Series::Style::ticks ? "m9-4v9"
                                                                  : "h18";
      svg += stroke(fmt::format("M{} 18{}", x, sample), series.colour, 2) +
             label(x + 24, 22, "start", xml(series.label));
      x += 44 + (7.0 * static_cast<double>(series.label.size()));
    }
  }
  return svg;
}

}  // namespace

std::string render_svg(const std::vector<Panel>& panels, int columns) {
  const auto count = static_cast<int>(panels.size());
  const int rows = (count + columns - 1) / columns;
  const double width = picture_width / columns;
  std::string svg = fmt::format(
      R"(<svg xmlns="http://www.w3.org/2000/svg" width="{0}" height="{1}" viewBox="0 0 {0} {1}" )"
      R"(font-family="sans-serif" font-size="12" fill="#222"><rect width="100%" height="100%" fill="#fff"/>)"
      "\n",
      picture_width, legend_height + (rows * panel_height));
  svg += legend(panels);
  Axis shared;
  for (const Panel& panel : panels) {
    if (panel.shares_x) cover(panel, shared, &Point::x);
  }
  for (int p = 0; p < count; ++p) {
    const int row = p / columns;
    svg += fmt::format("<g transform=\"translate({} {})\">\n{}</g>\n", (p % columns) * width,
                       legend_height + (row * panel_height),
                       draw(panels[p], panels[p].shares_x ? shared : Axis{}, width));
  }
  return svg + "</svg>\n";
}

}  // namespace scalekeeper::analysis
