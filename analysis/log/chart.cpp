#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <tuple>

#include "analysis/log/explain.hpp"
#include "analysis/plot.hpp"

namespace scalekeeper::analysis {

std::string plot(const Explanation& explanation, std::string_view name) {
  const Run& run = explanation.run;
  const bool by_step =
      run.tally.steps() > 0 || run.finite_losses.last.step || run.bad_losses.last.step;
  const auto series = [&](const char* label, const char* colour, Series::Style style,
                          const Samples& samples, bool logarithm) {
    std::vector<Samples::Sample> all;
    for (const auto& [low, high] : samples.buckets()) all.insert(all.end(), {low, high});
    // Within one line, a scale goes from the higher value to the lower.
    std::ranges::sort(all, {}, [&](const Samples::Sample& each) {
      return std::tuple(by_step ? each.x : 0, each.line, -each.value);
    });
    Series drawn{label, colour, style};
    for (const auto& [x, line, value] : all) {
      drawn.points.push_back({by_step ? x : line, logarithm ? std::log2(value) : value});
    }
    return drawn;
  };
  const Series skips = series("skipped step", "#d55e00", Series::Style::ticks, run.skips, false);
  const Series nans = series("loss not finite", "#000000", Series::Style::ticks, run.nans, false);

  std::vector<Panel> panels;
  const auto add = [&](const char* title, bool powers_of_two, const Series& line,
                       const Series& marks) {
    panels.push_back(
        {title, powers_of_two, {line, marks}, by_step ? "step" : "line of the log", true});
  };
  if (run.scale)
    add("loss scale", true, series("", "#0059b3", Series::Style::steps, run.scales, true), skips);
  if (run.finite_losses.count + run.bad_losses.count > 0 || !run.scale) {
    add("loss", false, series("", "#0059b3", Series::Style::line, run.losses, false),
        run.scale ? nans : skips);
    if (!run.scale) panels.back().series.push_back(nans);
  }
  if (!run.norms.buckets().empty())
    add("gradient norm", true, series("", "#0059b3", Series::Style::line, run.norms, true), skips);
  panels.front().title += fmt::format(" in {}: {}", name, to_string(explanation.verdict));
  return render_svg(panels, 1);
}

}  // namespace scalekeeper::analysis
