#include "scaler/reports/skip_tally.hpp"

#include <algorithm>
#include <bit>

namespace scalekeeper {
namespace {

constexpr std::uint64_t told_in_full = 3;  // The first few, since an origin takes a step or two.

// Skips have stopped when none has come for this many usual gaps, and this many checks.
constexpr std::int64_t gaps_to_recover = 8;
constexpr std::int32_t checks_to_recover = 64;
constexpr std::int32_t checks_to_forget_repeats = 1000;

// A healthy run has at most one overflow in this many steps, as its scale grows into the limit.
std::int32_t healthy_gap(const Policy& policy) {
  return policy.measured
             ? 1000
             : std::max(policy.growth_interval / 2 / policy.hysteresis / policy.growth_octaves, 1);
}

std::uint32_t topics_of(const Report& skip) {
  return (4U << static_cast<unsigned>(skip.reason)) | (skip.origin ? 2U : 0U) |
         (skip.evidence.findings.never_cleared ? 1U : 0U);
}

}  // namespace

void SkipTally::observe(const Record& check, const Policy& policy) {
  if (check.state_before == State::warmup) return;
  history = (history << 1) | (check.decision.apply() ? 0 : 1);
  if (check.decision.apply()) {
    observe_applied(policy);
  } else {
    observe_skip(check);
  }
}

void SkipTally::observe_skip(const Record& check) {
  if ((history & 2) != 0) return;
  usual_gap += (checks_since_skip - usual_gap) / (usual_gap == 0 ? 1 : 4);
  checks_since_skip = 0;
  if (check.decision.reason == Reason::overflow) {
    excess_overflows = std::min(excess_overflows + 1, excess_overflows_to_warn);
  } else {
    incurable_runs = std::min(incurable_runs + 1, incurable_runs_to_warn);
  }
  stalling = stalling || std::popcount(history & ~(history >> 1)) >= dense_runs_to_warn ||
             incurable_runs == incurable_runs_to_warn ||
             excess_overflows == excess_overflows_to_warn;
}

void SkipTally::observe_applied(const Policy& policy) {
  checks_since_skip = std::min(checks_since_skip + 1, count_limit);
  if (++checks_since_forgiving >= healthy_gap(policy)) {
    checks_since_forgiving = 0;
    excess_overflows = std::max(excess_overflows - 1, 0);
  }
  if (checks_since_skip <= gaps_to_recover * usual_gap) return;
  if (stalling && checks_since_skip >= checks_to_recover) {
    stalling = false;
    incurable_runs = excess_overflows = 0;
  }
  if (checks_since_skip >= checks_to_forget_repeats) {
    repeats = {};
    topics_told = 0;
  }
}

void SkipTally::count_repeats(Report& skip) {
  if (skip.severity() == Severity::info) return;
  if (repeats.count++ == 0) repeats.since_step = skip.step;
  const bool news = (topics_of(skip) & ~topics_told) != 0;
  skip.repeats = repeats;
  skip.is_repetition = !news && repeats.count > told_in_full && !sums_up(repeats.count);
  // A summary has no room for news, which waits for the next skip.
  if (!sums_up(repeats.count)) topics_told |= topics_of(skip);
}

bool SkipTally::sums_up(std::uint64_t count) {
  while (count > 10 && count % 10 == 0) count /= 10;
  return count == 10;
}

}  // namespace scalekeeper
