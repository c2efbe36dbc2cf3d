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
                          const Samples& samples, YAxis axis) {
    std::vector<Samples::Sample> all;
    for (const auto& [low, high] : samples.buckets()) all.insert(all.end(), {low, high});
    // Within one line, a scale goes from the higher value to the lower.
    std::ranges::sort(all, {}, [&](const Samples::Sample& each) {
      return std::tuple(by_step ? each.x : 0, each.line, -each.value);
    });
    Series drawn{label, colour, style};
    for (const auto& [x, line, value] : all) {
      drawn.points.push_back({by_step ? x : line, axis == YAxis::linear    ? value
                                                  : axis == YAxis::decades ? std::log10(value)
                                                                           : std::log2(value)});
    }
    return drawn;
  };
  const Series skips = series(run.tally.skipped() > 0 ? "skipped step" : "norm not finite",
                              "#d55e00", Series::Style::ticks, run.series.skips, YAxis::linear);
  const Series nans =
      series("loss not finite", "#000000", Series::Style::ticks, run.series.nans, YAxis::linear);

  std::vector<Panel> panels;
  const auto add = [&](const char* title, YAxis axis, const Series& line, const Series& marks) {
    panels.push_back({title, axis, {line, marks}, by_step ? "step" : "line of the log", true});
  };
  if (run.scale)
    add("loss scale", YAxis::powers_of_two,
        series("", "#0059b3", Series::Style::steps, run.series.scales, YAxis::powers_of_two),
        skips);
  if (run.finite_losses.count + run.bad_losses.count > 0 || !run.scale) {
    add("loss", YAxis::linear,
        series("", "#0059b3", Series::Style::line, run.series.losses, YAxis::linear),
        run.scale ? nans : skips);
    if (!run.scale) panels.back().series.push_back(nans);
  }
  if (!run.series.norms.buckets().empty())
    add("gradient norm", YAxis::decades,
        series("", "#0059b3", Series::Style::line, run.series.norms, YAxis::decades), skips);
  panels.front().title += fmt::format(" in {}: {}", name, to_string(explanation.verdict));
  return render_svg(panels, 1);
}

}  // namespace scalekeeper::analysis
