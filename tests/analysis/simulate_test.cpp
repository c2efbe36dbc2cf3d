// The policy on real gradients.
#include "analysis/simulate.hpp"

#include <algorithm>
#include <filesystem>
#include <map>

#include "analysis/plot.hpp"
#include "tests/scaler/trainer.hpp"

namespace scalekeeper::analysis {
namespace {

using Traces = std::map<std::string, Trace>;

Traces read_folder(const std::string& folder) {
  Traces read;
  for (const auto& file : std::filesystem::directory_iterator(SOURCE_DIR "/tests/data/" + folder)) {
    std::ifstream in(file.path());
    read[file.path().stem()] = read_trace(in);
  }
  return read;
}

const Traces& traces() {
  static const Traces all = read_folder("traces");
  return all;
}

Totals total_over_traces(const Variant& variant, const Config& config,
                         const Traces& all = traces()) {
  std::vector<Replay> replays;
  for (const auto& [name, trace] : all) replays.push_back(replay(trace, variant, config));
  EXPECT_GE(replays.size(), 2U);
  return total(replays);
}

// These figures were worked out apart from this code, from each peer's own update rule.
TEST(Simulate, ReproducesThePeersFigures) {
  const std::vector<std::vector<std::pair<std::uint64_t, double>>> expected{
      {{49, 3.31}, {3082, 2.72}, {3201, 2.71}, {13, 5.78}},
      {{84, 5.87}, {8117, -1}, {8231, -1}, {26, 7.05}},
      {{60, 3.46}, {3125, 2.95}, {3238, 2.95}, {13, 5.78}}};
  for (std::size_t v = 0; v < variants.size(); ++v) {
    for (std::size_t p = 0; p < peers().size(); ++p) {
      const Totals totals = total_over_traces(variants[v], peers()[p].config);
      EXPECT_EQ(totals.skipped, expected[v][p].first);
      EXPECT_NEAR(100 * totals.flushed_share.value_or(-0.01), expected[v][p].second, 0.005);
    }
  }
}

TEST(Policy, SkipsFarFewerStepsThanPyTorchAndFlushesLittleMore) {
  for (const std::string folder : {"traces", "held_out", "pretrained"}) {
    const Traces all = read_folder(folder);
    for (const Variant& variant : variants) {
      const bool plain = variant.name == "plain";
      const Totals ours = total_over_traces(variant, {}, all);
      const Totals theirs = total_over_traces(variant, peers().front().config, all);
      EXPECT_LE(ours.skipped * (plain && folder == "traces" ? 3 : 2), theirs.skipped)
          << folder << ", " << variant.name;
      EXPECT_LE(ours.flushed_share.value_or(1),
                (plain ? 1.05 : 1.10) * theirs.flushed_share.value_or(0))
          << folder << ", " << variant.name;
    }
  }
}

TEST(Policy, FromAnyStartAtMostFiveStepsAreSkippedBeforeTheFirstIsApplied) {
  for (const auto& [name, trace] : traces()) {
    for (int start = -16; start <= 32; ++start) {
      const auto applied = replay({trace.begin(), trace.begin() + 6}, variants[0],
                                  {.init_scale = std::ldexp(1, start)})
                               .applied;
      EXPECT_GT(std::ranges::count(applied, true), 0) << name << " from 2^" << start;
    }
  }
}

TEST(Policy, SixteenOctavesTooLowIsMadeGoodInFortySteps) {
  for (const auto& [name, trace] : traces()) {
    const Trace start(trace.begin(), trace.begin() + 41);
    const int usual = replay(start, variants[0], {}).exponents.back();  // NOLINT(*-char-misuse)
    const Config low{.init_scale = std::ldexp(1, usual - 16), .min_scale = 0x1p-32};
    EXPECT_NEAR(replay(start, variants[0], low).exponents.back(), usual, 3) << name;
  }
}

TEST(Policy, NoHealthyTraceIsSaidToDivergeOrStall) {
  Traces all = read_folder("held_out");
  all.insert(traces().begin(), traces().end());
  for (const auto& [name, trace] : all) {
    for (const Variant& variant : variants) {
      std::vector<std::string> alarms;
      replay(trace, variant, {}, [&](const Report& report) {
        if (report.kind == Report::Kind::warning && report.warning != Warning::scale_below_one)
          alarms.push_back(report.message());
      });
      EXPECT_THAT(alarms, IsEmpty()) << name;
    }
  }
}

TEST(Simulate, EveryStepAfterAFailureCountsAsSkipped) {
  const Replay run = replay(traces().at("gru_seq2seq_sum"), variants[1], {.min_scale = 1});
  EXPECT_EQ(run.cause, Cause::stuck_at_floor);
  EXPECT_EQ(run.skipped, 8000U);
  EXPECT_EQ(run.flushed_share, std::nullopt);
}

TEST(Plot, TextStaysTextAndTheSizeDoesNotGrowWithThePoints) {
  Series series{"a&b", "#000"};
  for (int i = 0; i < 500'000; ++i)
    series.points.push_back({static_cast<double>(i), i % 1000 == 0 ? NAN : std::sin(i)});
  const std::string svg = render_svg({{"<script>\x01\xff", YAxis::linear, {series}}}, 1);
  EXPECT_THAT(svg, AllOf(HasSubstr(R"(&lt;script&gt;\x01\xff)"), HasSubstr("a&amp;b"),
                         Not(HasSubstr("nan"))));
  EXPECT_LT(svg.size(), 50'000U);
}

}  // namespace
}  // namespace scalekeeper::analysis
