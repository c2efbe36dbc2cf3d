// One verdict from several. The worst part decides, unless a later launch has replaced it.
#include <fmt/format.h>

#include <algorithm>
#include <tuple>
#include <utility>

#include "analysis/log/explain.hpp"
#include "analysis/log/regex.hpp"
#include "analysis/text.hpp"

namespace scalekeeper::analysis {
namespace {

// Many ranks other than the first print nothing about training.
bool is_silent(const Explanation& part) {
  const Run& run = part.run;
  return part.verdict == Verdict::inconclusive && run.records.count + run.tally.skipped() == 0 &&
         !run.unread;
}

// A rank that prints skips and no losses adds nothing to one that prints both.
bool only_shows_skips(const Explanation& part, std::uint64_t skips_of_healthy_part) {
  return part.verdict == Verdict::inconclusive && part.run.records.count == 0 && !part.run.unread &&
         part.skipped_steps <= skips_of_healthy_part;
}

// The lowest is the worst.
int rank_of(const Explanation& part) {
  if (is_silent(part)) return static_cast<int>(Verdict::inconclusive) + 2;
  return static_cast<int>(part.verdict == Verdict::healthy ? Verdict::inconclusive : part.verdict) +
         (part.verdict == Verdict::healthy ? 1 : 0);
}

bool names_a_rank(const Explanation& part) {
  static const Regex rank(R"((?i)(rank|worker|node|gpu)[-_. ]?\d+(/?[^/]*)$)");
  return rank.is_in(part.file);
}

// A launch that resumes another starts later and gets at least as far. One that began afresh goes
// on learning long after the other has ended, which no rank of a dead job does.
bool replaces(const Explanation& later, const Explanation& earlier) {
  const Span& ours = later.run.records;
  const Span& theirs = earlier.run.records;
  if (!ours.last.step || !theirs.last.step) return false;
  const std::uint64_t margin =
      2 * std::max<std::uint64_t>({earlier.run.stride, later.run.stride, 1});
  if (ours.first.step > theirs.first.step.value_or(0) + margin)
    return *ours.last.step >= *theirs.last.step;
  const std::uint64_t beyond = *ours.last.step - std::min(*ours.last.step, *theirs.last.step);
  return later.verdict == Verdict::healthy && earlier.verdict < Verdict::healthy &&
         !names_a_rank(earlier) && later.run.recent.loss_falls(2 * beyond / margin);
}

}  // namespace

Explanation combine_optimizers(std::map<std::uint32_t, Explanation> parts) {
  std::vector<Finding> findings;
  std::uint64_t skipped = 0;
  auto worst = parts.begin();
  auto latest = parts.begin();
  for (auto part = parts.begin(); part != parts.end(); ++part) {
    if (rank_of(part->second) < rank_of(worst->second)) worst = part;
    if (part->second.run.records.last.line > latest->second.run.records.last.line) latest = part;
    skipped = std::max(skipped, part->second.skipped_steps);
    for (Finding& finding : part->second.findings) {
      const bool is_of_all =
          finding.kind == "origin" || finding.kind == "rescue" || finding.kind == "abort";
      if (!is_of_all) finding.text = fmt::format("Optimizer {}: {}", part->first, finding.text);
      findings.push_back(std::move(finding));
    }
  }
  const std::optional<double> scale = latest->second.run.scale;
  const std::optional<Position> stop = parts.begin()->second.would_stop;
  Explanation whole = std::move(worst->second);
  if (whole.verdict != Verdict::healthy && !whole.run.abort)
    whole.summary = fmt::format("Optimizer {}: {}", worst->first, whole.summary);
  whole.findings = std::move(findings);
  whole.skipped_steps = skipped;
  // The optimizers share one scale, and one failure stops them all.
  if (scale) whole.run.scale = scale;
  if (stop) whole.would_stop = stop;
  return whole;
}

Explanation combine_files(std::vector<Explanation> parts) {
  // A file's launch is the length of the longest chain of files that it replaces.
  std::vector<std::size_t> order(parts.size());
  for (std::size_t i = 0; i < order.size(); ++i) order[i] = i;
  std::ranges::sort(order, {}, [&](std::size_t i) {
    const Span& records = parts[i].run.records;
    return std::tuple(records.first.step, records.last.step, i);
  });
  std::vector<std::size_t> launch(parts.size());
  std::vector<bool> is_replaced(parts.size());
  for (std::size_t n = 0; n < order.size(); ++n) {
    for (std::size_t m = 0; m < n; ++m) {
      const auto [later, earlier] = std::pair(order[n], order[m]);
      if (!replaces(parts[later], parts[earlier])) continue;
      launch[later] = std::max(launch[later], launch[earlier] + 1);
      is_replaced[earlier] = true;
    }
  }

  std::map<std::size_t, std::uint64_t> skips_of_launch;
  std::optional<std::uint64_t> skips_if_healthy;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    skips_of_launch[launch[i]] = std::max(skips_of_launch[launch[i]], parts[i].skipped_steps);
    if (parts[i].verdict == Verdict::healthy && !is_replaced[i])
      skips_if_healthy = std::max(skips_if_healthy.value_or(0), parts[i].skipped_steps);
  }
  const auto badness = [&](std::size_t i) {
    const bool adds_nothing = skips_if_healthy && only_shows_skips(parts[i], *skips_if_healthy);
    return std::tuple(is_replaced[i] || adds_nothing, rank_of(parts[i]), i);
  };
  const std::size_t worst = *std::ranges::min_element(order, {}, badness);

  // Ranks say much the same, so only the deciding file is told in full.
  std::vector<Finding> findings;
  for (const std::size_t i : order) {
    const Explanation& part = parts[i];
    if (i == worst || is_silent(part) || (part.verdict == parts[worst].verdict && !is_replaced[i]))
      continue;
    const bool may_be_later_launch =
        !is_replaced[i] && part.verdict == Verdict::healthy &&
        part.run.records.last.step != parts[worst].run.records.last.step;
    findings.push_back(
        {is_replaced[i] ? "earlier_launch" : "other_file",
         {},
         fmt::format(
             "{}{} is {}: {}{}", printable(part.file), is_replaced[i] ? ", an earlier launch," : "",
             to_string(part.verdict), part.summary,
             may_be_later_launch
                 ? " It is taken for another rank. If it is a later launch, explain it alone."
                 : ""),
         part.file});
  }
  Explanation whole = std::move(parts[worst]);
  for (Finding& finding : whole.findings) finding.file = whole.file;
  whole.findings.insert(whole.findings.end(), findings.begin(), findings.end());
  whole.skipped_steps = 0;
  for (const auto& [number, skips] : skips_of_launch) whole.skipped_steps += skips;
  return whole;
}

}  // namespace scalekeeper::analysis
