#include "analysis/simulate.hpp"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "analysis/plot.hpp"
#include "analysis/text.hpp"
#include "cli/commands.hpp"
#include "cli/files.hpp"
#include "scalekeeper/deepspeed.hpp"

namespace scalekeeper::cli {
namespace {

using namespace analysis;  // NOLINT(google-build-using-namespace)
using Json = nlohmann::ordered_json;

struct Result {
  const Variant* variant;
  std::string scaler;
  std::vector<Replay> replays;  // One for each trace.
};

Config own_config(const SimulateOptions& options) {
  DeepSpeedConfig read;
  if (!options.deepspeed_config.empty()) {
    read_file(options.deepspeed_config, [&](std::istream& in) {
      std::string text((std::size_t{1} << 20) + 1, '\0');  // Enough to be refused as too large.
      text.resize(in.read(text.data(), std::ssize(text)).gcount());
      read = read_deepspeed_config(text);
    });
  }
  if (options.init_scale) read.config.init_scale = options.init_scale;
  for (const auto& notices : {read.notices, validate(read.config)}) {
    for (const std::string& notice : notices) fmt::print(stderr, "scalekeeper: {}\n", notice);
  }
  return read.config;
}

Json figures(Json head, const auto& of) {
  head["skipped_steps"] = of.skipped;
  head["flushed_share"] = of.flushed_share ? Json(*of.flushed_share) : Json();
  return head;
}

Json as_json(const std::vector<Result>& results, const std::vector<std::string>& paths) {
  Json all = Json::array();
  for (const Result& result : results) {
    Json entry = figures({{"variant", result.variant->name}, {"scaler", result.scaler}},
                         total(result.replays));
    for (std::size_t t = 0; t < paths.size(); ++t) {
      const Replay& each = result.replays[t];
      Json trace = figures({{"trace", paths[t]}, {"steps", each.applied.size()}}, each);
      trace["failed"] = each.cause == Cause::none ? Json() : Json(to_string(each.cause));
      entry["traces"].push_back(trace);
    }
    all.push_back(entry);
  }
  return {{"results", all}};
}

void print_table(const std::vector<Result>& results, const std::vector<std::string>& paths) {
  constexpr std::string_view row = "{:<9}{:<13}{:>13}{:>15}{}\n";
  fmt::print(row, "variant", "scaler", "skipped steps", "flushed share", "");
  for (const Result& result : results) {
    std::string remarks;
    for (std::size_t t = 0; t < paths.size(); ++t) {
      const Replay& each = result.replays[t];
      if (each.cause == Cause::none && each.flushed_share) continue;
      const std::string name = printable(std::filesystem::path(paths[t]).filename().string());
      remarks += each.cause == Cause::none
                     ? fmt::format("  never trains on {}", name)
                     : fmt::format("  fails on {} ({})", name, to_string(each.cause));
    }
    const Totals totals = total(result.replays);
    fmt::print(row, result.variant->name, result.scaler, totals.skipped,
               totals.flushed_share ? fmt::format("{:.2f}%", 100 * *totals.flushed_share) : "-",
               remarks);
  }
}

// The first variant's results. Ours is drawn last, on top.
Panel panel_of(const std::vector<Result>& results, const Trace& trace, const std::string& path,
               std::size_t t) {
  constexpr std::array colours{"#0059b3", "#e69f00", "#009e73", "#cc79a7", "#8c6d46"};
  const Variant* variant = results.front().variant;
  Panel panel{fmt::format("{} ({})", std::filesystem::path(path).stem().string(), variant->name),
              analysis::YAxis::powers_of_two};
  // Scales far above every scaler's would squash the picture, and say nothing.
  const Replay& own = results.front().replays[t];
  const double sky = *std::ranges::max_element(own.exponents) + 8;
  Series limit{"overflows from here", "#c4c4c4"};
  for (std::size_t s = 0; s < trace.size(); ++s) {
    limit.points.push_back(
        {static_cast<double>(s), std::min(std::log2(variant->overflow_scale(trace[s])), sky)});
  }
  panel.series.push_back(limit);
  for (std::size_t r = colours.size(); r-- > 0;) {
    const Replay& each = results.at(r).replays[t];
    Series scale{results[r].scaler, colours[r], Series::Style::steps};
    Series skips{r == 0 ? "skipped step" : "", colours[r], Series::Style::crosses};
    for (std::size_t s = 0; s < trace.size(); ++s) {
      if (each.exponents[s] > sky) continue;
      scale.points.push_back({static_cast<double>(s), static_cast<double>(each.exponents[s])});
      if (!each.applied[s]) skips.points.push_back(scale.points.back());
    }
    panel.series.insert(panel.series.end(), {scale, skips});
  }
  return panel;
}

}  // namespace

int simulate(const SimulateOptions& options) {
  std::vector<Contender> contenders = peers();
  contenders.insert(contenders.begin(), {"scalekeeper", own_config(options)});
  std::vector<Result> results;
  for (const Variant& variant : variants) {
    if (!options.variant.empty() && options.variant != variant.name) continue;
    for (const Contender& contender : contenders) results.push_back({&variant, contender.name, {}});
  }

  std::vector<Panel> panels;
  bool failed = false;
  for (std::size_t t = 0; t < options.traces.size(); ++t) {
    Trace trace;
    read_file(options.traces[t], [&](std::istream& in) { trace = read_trace(in); });
    for (std::size_t r = 0; r < results.size(); ++r) {
      results[r].replays.push_back(
          replay(trace, *results[r].variant, contenders[r % contenders.size()].config));
      failed = failed || results[r].replays.back().cause != Cause::none;
    }
    if (!options.plot.empty()) panels.push_back(panel_of(results, trace, options.traces[t], t));
  }

  if (!options.plot.empty()) {
    std::vector<std::string> inputs = options.traces;
    inputs.push_back(options.deepspeed_config);
    write_file(options.plot, render_svg(panels, panels.size() > 1 ? 2 : 1), inputs);
  }
  if (options.json) {
    print_json(as_json(results, options.traces));
  } else {
    print_table(results, options.traces);
  }
  return failed ? exit_problem : exit_fine;
}

}  // namespace scalekeeper::cli
