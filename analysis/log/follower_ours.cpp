// Follows what only our own record and messages say: warnings, counts of skips, origins and
// rescues.
#include <algorithm>
#include <utility>

#include "analysis/log/follower.hpp"
#include "analysis/log/quotes.hpp"
#include "scalekeeper/config.hpp"

namespace scalekeeper::analysis {
namespace {

constexpr std::size_t notes_kept = 16;
constexpr std::size_t steps_kept = 128;
// After this many skips in a row, the scaler's warnings leave most of them out.
constexpr std::uint64_t told_in_full = 3;

}  // namespace

// Our own lines name their step.
Position Follower::numbered(const Event& event) const {
  if (!event.has(Field::id)) return clock_.at(event);
  return {event.line, static_cast<std::uint64_t>(event[Field::id]), event[Field::id]};
}

void Follower::take_note(const Event& note) {
  std::optional<Finding> finding = read_note(note);
  if (!finding) {
    take_unread(note);
    return;
  }
  if (run_.notes.size() == notes_kept) run_.notes.pop_back();
  // The repair ends the trouble that led to it.
  if (finding->kind == "rescue") {
    run_.abort.reset();
    run_.recent.restart();
  }
  run_.notes.push_back(std::move(*finding));
}

void Follower::take_warnings(const Event& record) {
  // A line of our record names every warning that stands.
  const bool names_all = record.has(Field::own) && record.has(Field::step);
  const auto take_one = [&](Field field, std::optional<Position>& warning) {
    if (!names_all && !record.has(field)) return;
    warning.reset();
    if (record.get(field) != 1) return;
    warning = numbered(record);
    if (record.has(Field::step)) warning->step = static_cast<std::uint64_t>(record[Field::step]);
  };
  take_one(Field::stalling, run_.warnings.stalling);
  take_one(Field::diverging, run_.warnings.diverging);
  take_one(Field::clipped, run_.warnings.clipped);
}

void Follower::note_told(std::uint64_t step, std::uint64_t count) {
  told_.count += count;
  told_.steps.insert(told_.steps.end(), std::min<std::uint64_t>(count, steps_kept), step);
  while (told_.steps.size() > steps_kept) told_.steps.pop_front();
}

// Adds the skips that the scaler has counted and not logged. The count follows a skip or a failure.
void Follower::take_skip_count(const Event& event) {
  const bool has_failed = run_.abort && run_.abort->at.line == event.line;
  if (!event.has(Field::total) ||
      (run_.abort ? !has_failed || !run_.abort->at.step : told_.steps.empty()))
    return;
  settle_skip(std::nullopt, std::nullopt);
  const std::uint64_t step = has_failed ? *run_.abort->at.step : told_.steps.back();
  const std::uint64_t total = std::min(static_cast<std::uint64_t>(event[Field::total]), step);
  const std::uint64_t since = event.has(Field::tick)
                                  ? std::min(static_cast<std::uint64_t>(event[Field::tick]), step)
                                  : step + 1 - total;
  if (total >= told_in_full) run_.skips_unlogged_until = step + Config{}.patience;

  const auto counted = static_cast<std::uint64_t>(
      std::ranges::count_if(told_.steps, [&](std::uint64_t each) { return each >= since; }));
  if (event.has(Field::tick) && std::exchange(told_.since, since) != since) told_.count = counted;
  const std::uint64_t known = (since == told_.since ? told_.count : counted) + (has_failed ? 1 : 0);
  const std::uint64_t missing = total - std::min(total, known);
  note_told(step, missing);
  run_.tally.count_lines(missing);
  if (missing == 0 || step + 1 - since != total) return;
  const Position at{event.line, step, static_cast<double>(step)};
  if (run_.final_bad_losses.count > 0) add_bad_losses(at, missing);
  add_skips(at, missing, std::nullopt);
}

}  // namespace scalekeeper::analysis
