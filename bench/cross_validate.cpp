// Does the measured estimator's tuning carry over to a trace that it was not fitted to?
// For each trace, this fits the constants to all the others, and scores the one left out.
//
//   cross_validate TRACE.csv...
#include <fmt/core.h>

#include <algorithm>
#include <fstream>
#include <vector>

#include "analysis/simulate.hpp"
#include "scaler/core.hpp"
#include "scaler/machine/msm.hpp"

namespace scalekeeper::analysis {
namespace {

struct Score {
  double skipped = 0;
  double flushed = 0;
};

using Scores = std::array<Score, variants.size()>;

// The tuning is not a public setting, so this drives the core itself.
Scores score(const Trace& trace, const Policy& policy) {
  Scores scores;
  for (std::size_t v = 0; v < variants.size(); ++v) {
    Core core = Core::fresh(policy);
    for (const TraceRow& row : trace) {
      const Evidence evidence = variants[v].evidence(row, power_of_two(core.memory.exponent));
      const Record check = core.check<machine::Msm>(policy, 0, evidence.findings);
      if (check.decision.apply()) scores[v].flushed += row.flushed_share(core.memory.exponent);
      core.update<machine::Msm>(policy);
    }
    scores[v] = {static_cast<double>(core.skips),
                 scores[v].flushed / static_cast<double>(core.steps - core.skips)};
  }
  return scores;
}

Score sum_without(const std::vector<Scores>& of_traces, std::size_t variant, std::size_t left_out) {
  Score sum;
  for (std::size_t t = 0; t < of_traces.size(); ++t) {
    if (t != left_out)
      sum = {sum.skipped + of_traces[t][variant].skipped,
             sum.flushed + of_traces[t][variant].flushed};
  }
  return sum;
}

// The worst figure, as a share of its target: 1/3 and 1.05 on plain, and 1/2 and 1.10 otherwise.
double misfit(const std::vector<Scores>& ours, const std::vector<Scores>& peer,
              std::size_t left_out) {
  double worst = 0;
  for (std::size_t v = 0; v < variants.size(); ++v) {
    const Score a = sum_without(ours, v, left_out);
    const Score b = sum_without(peer, v, left_out);
    worst = std::max({worst, a.skipped / b.skipped / (v == 0 ? 1.0 / 3 : 0.5),
                      a.flushed / b.flushed / (v == 0 ? 1.05 : 1.1)});
  }
  return worst;
}

void cross_validate(const std::vector<Trace>& traces) {
  const auto score_all = [&](const Policy& policy) {
    std::vector<Scores> all;
    for (const Trace& trace : traces) all.push_back(score(trace, policy));
    return all;
  };
  std::vector<std::string> notices;
  const std::vector<Scores> pytorch = score_all(resolve(peers().front().config, notices));
  std::vector<std::vector<Scores>> grid;
  for (const int quarters : {5, 6, 7, 8}) {
    for (const int decay : {2, 3, 4}) {
      for (const int recurrence : {32, 128, 512})
        grid.push_back(score_all({.tuning = {quarters * octave / 4, decay, recurrence}}));
    }
  }
  std::vector<Scores> held_out;
  for (std::size_t t = 0; t < traces.size(); ++t) {
    held_out.push_back(
        std::ranges::min(grid, {}, [&](const auto& ours) { return misfit(ours, pytorch, t); })[t]);
  }
  for (std::size_t v = 0; v < variants.size(); ++v) {
    const Score ours = sum_without(held_out, v, traces.size());
    const Score theirs = sum_without(pytorch, v, traces.size());
    fmt::print("{}: {} skipped steps against PyTorch's {}, at {:.3f} times its flushed share\n",
               variants[v].name, ours.skipped, theirs.skipped, ours.flushed / theirs.flushed);
  }
}

}  // namespace
}  // namespace scalekeeper::analysis

int main(int argc, char** argv) try {
  if (argc < 3) throw std::runtime_error("usage: cross_validate TRACE.csv TRACE.csv...");
  std::vector<scalekeeper::analysis::Trace> traces;
  for (int i = 1; i < argc; ++i) {
    std::ifstream in(argv[i]);
    traces.push_back(scalekeeper::analysis::read_trace(in));
  }
  scalekeeper::analysis::cross_validate(traces);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
