// Follows skips, bursts and restarts. Lines that report progress are in follower_records.cpp.
#include "analysis/log/follower.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "analysis/log/quotes.hpp"
#include "scaler/policy.hpp"

namespace scalekeeper::analysis {
namespace {

// Halving from 2^32 to a floor of 1 takes about this many skips.
constexpr std::uint64_t longest_descent = 34;
// No framework grows its scale within fewer steps by default.
constexpr std::uint64_t shortest_window = 16;

}  // namespace

const double lowest_useful_scale = std::ldexp(1, Policy{}.min_exponent);

void Follower::follow(std::span<const Event> events) {
  calibrate(events);
  for (const Event& event : events) take(event);
}

// The live detector sees every step. A log shows fewer, so each sample must count for more.
void Follower::calibrate(std::span<const Event> events) {
  copies_.survey(events);
  if (calibrated_) return;
  // The training loop's loss is the best of the kinds that come often.
  std::map<std::uint64_t, int> count_of_shape;
  int most = 0;
  int all = 0;
  int new_ticks = 0;
  double tick = -1;
  for (const Event& event : events) {
    if (!event.has(Field::loss) || event.shape == 0) continue;
    most = std::max(most, ++count_of_shape[event.shape]);
    ++all;
    if (event.has(Field::tick) && std::exchange(tick, event[Field::tick]) != event[Field::tick])
      ++new_ticks;
  }
  // Where each step has one loss under one of many keys, a name or a label has run into the key.
  keys_vary_ = count_of_shape.size() > 3 && 10 * new_ticks >= 9 * all;
  for (const auto& [shape, count] : count_of_shape) {
    if (5 * count >= 4 * most) usual_shape_ = shape;
  }
  std::vector<double> steps;
  int losses = 0;
  for (const Event& event : events) {
    if (!event.has(Field::loss) || (event.shape != usual_shape_ && !keys_vary_)) continue;
    const auto step = event.has(Field::step) ? event.get(Field::step) : event.get(Field::tick);
    if (step && !steps.empty() && steps.back() == *step) continue;
    if (step) steps.push_back(*step);
    ++losses;
  }
  const double stride =
      steps.size() > 2 ? std::max(steps[steps.size() / 2] - steps[(steps.size() / 2) - 1], 1.0) : 1;
  const Pace live;
  pace_ = {.learn = std::clamp(losses / 6, 4, live.learn),
           .sustain = std::clamp(std::min(losses / 8, static_cast<int>(10 * live.sustain / stride)),
                                 3, live.sustain)};
  pace_.judge_from = std::max(pace_.learn / 2, 4);
  calibrated_ = losses > 0;
}

void Follower::take(const Event& event) {
  if (event.has(Field::floor) && event[Field::floor] > 0) run_.floor = event[Field::floor];
  run_.own = run_.own || event.has(Field::own);
  if (event.has(Field::fp16) && event.get(Field::id) == 16) run_.dynamic = event[Field::fp16] == 1;
  if (open_skip_ &&
      (event.is_progress() || event.meaning == Meaning::abort || event.meaning == Meaning::start))
    settle_skip(std::nullopt, std::nullopt);
  if (event.meaning == Meaning::figures) {
    take_record(event);
    if (event.has(Field::eval_loss))
      run_.evaluations.add(event, clock_.at(event), run_.finite_losses.count);
  } else if (event.is_skip()) {
    take_skip(event);
  } else if (event.meaning == Meaning::abort) {
    if (!run_.abort) run_.abort = {event.cause, numbered(event)};
    since_abort_ = 0;
  } else if (event.meaning == Meaning::start) {
    restart(clock_.at(event));
  } else if (event.meaning == Meaning::skip_count) {
    take_skip_count(event);
  } else if (event.meaning == Meaning::note) {
    take_note(event);
  } else if (event.meaning == Meaning::unread) {
    take_unread(event);
  } else {
    take_scale_line(event);
  }
}

void Follower::take_scale_line(const Event& event) {
  const bool grew = event.has(Field::from) && event.get(Field::scale) > event[Field::from];
  const bool tells_of_skip = !grew && event.meaning == Meaning::scale_set;
  if (event.meaning != Meaning::scale_set) run_.dynamic = event.meaning == Meaning::dynamic_scale;
  if (event.has(Field::from) && !run_.dynamic) run_.dynamic = true;
  settle_skip(tells_of_skip ? event.get(Field::from) : std::nullopt,
              tells_of_skip ? event.get(Field::scale) : std::nullopt);
  if (grew) note_applied();
  if (event.has(Field::scale)) set_scale(event[Field::scale], clock_.at(event));
}

void Follower::take_unread(const Event& event) {
  if (!run_.unread) run_.unread.emplace();
  run_.unread->at = clock_.at(event);
  run_.unread->text = event.text.substr(0, longest_quote + 1);
  run_.unread->records_before = run_.records.count;
}

// Whether the scale must have grown since the last skip, which takes applied steps.
bool Follower::grew_back(const Event& skip, const Position& at) const {
  if (!run_.scale || !skip.has(Field::scale)) return false;
  if (skip.has(Field::from)) return skip[Field::from] > *run_.scale;
  if (skip[Field::scale] != *run_.scale) return skip[Field::scale] > *run_.scale;
  // The line gives only the new scale, and it is the old one. That is a floor, or a sawtooth.
  const Position& last = run_.final_burst.skips.last;
  const bool held = skip.has(Field::id) && skip.has(Field::rank);
  if (held || *run_.scale == 0) return false;
  if (at.step && last.step) return *at.step >= *last.step + shortest_window;
  return quiet_ > (*run_.scale > run_.floor.value_or(1) ? 0 : 1);
}

void Follower::take_skip(const Event& skip) {
  if (skip.has(Field::scale) && !run_.dynamic) run_.dynamic = true;
  if (skip.meaning == Meaning::skip_detail && skip.has(Field::scale) &&
      (open_skip_ || skips_have_details_)) {
    skips_have_details_ = true;
    // The skip is counted already, and this line adds its scales.
    settle_skip(skip.get(Field::from), skip[Field::scale]);
    set_scale(skip[Field::scale], clock_.at(skip));
    return;
  }
  if (!copies_.is_new(skip)) return;
  settle_skip(std::nullopt, std::nullopt);

  Position at = clock_.next_skip(skip);
  if (skip.meaning == Meaning::numbered_skip) {
    at = numbered(skip);
    note_told(*at.step);
    // Where skips are all that a log shows, they are its clock.
    if (run_.records.count == 0) {
      run_.counts_steps = true;
      run_.recent.set_time(*at.step);
    }
    const Span& before = run_.final_burst.skips;
    // A gap in the numbers means applied steps, unless the scaler has stopped logging each skip.
    const bool may_be_unlogged =
        at.step < run_.skips_unlogged_until && (quiet_ == 0 || run_.final_bad_losses.count > 0);
    if (before.count > 0 && before.last.x + 1 < at.x && !may_be_unlogged) {
      note_applied();
      end_bad_losses();
    }
  } else if (grew_back(skip, at)) {
    note_applied();
  }
  run_.tally.count_lines(1);
  if (skip.has(Field::loss)) add_bad_losses(at, 1);
  open_skip_ = at;
  if (skip.has(Field::scale)) settle_skip(skip.get(Field::from), skip.get(Field::scale));
}

void Follower::settle_skip(std::optional<double> from, std::optional<double> to) {
  const std::optional<Position> at = std::exchange(open_skip_, std::nullopt);
  if (!at) return;
  if (from) set_scale(*from, *at);
  run_.recent.lose_steps(1, is_warming_up());
  add_skips(*at, 1, to);
}

void Follower::add_skips(const Position& at, std::uint64_t count,
                         std::optional<double> scale_after) {
  Burst& burst = run_.final_burst;
  if (burst.skips.count == 0) burst.scale_before = run_.scale;
  if (burst.skips.count == 0) burst.losses_before = run_.finite_losses.count;
  most_quiet_ = burst.skips.count == 0 ? 0 : std::max(most_quiet_, quiet_);
  least_quiet_ = burst.skips.count <= 1 ? quiet_ : std::min(least_quiet_, quiet_);
  quiet_ = 0;
  burst.skips.add(at, count);
  trouble_.add_skips(at, count, burst.of_norms, {run_.trained, run_.scale});

  // Hysteresis also leaves a scale unchanged, but not for long.
  unchanged_ = scale_after && scale_after == run_.scale ? unchanged_ + count : 0;
  bool incurable = run_.dynamic == false;
  if (scale_after) {
    if (unchanged_ >= enough_skips && burst.incurable.count == 0 &&
        *scale_after > run_.floor.value_or(1)) {
      burst.incurable.add(at, unchanged_ - count);
      run_.floor = scale_after;
    }
    incurable = incurable || *scale_after < lowest_useful_scale ||
                (unchanged_ > 0 && *scale_after <= run_.floor.value_or(1));
  } else {
    incurable = incurable || run_.scale_shown_as_zero || (!run_.dynamic && run_.trained) ||
                burst.skips.count > longest_descent;
  }
  if (incurable) burst.incurable.add(at, count);
  run_.series.skips.add(at, (run_.scale ? run_.scale : scale_after).value_or(0));
  if (scale_after) set_scale(*scale_after, at);
}

void Follower::set_scale(double scale, const Position& at) {
  run_.scale = scale;
  run_.highest_scale = std::max(run_.highest_scale, scale);
  run_.scale_shown_as_zero = false;
  if (run_.final_burst.skips.count > 0 && quiet_ <= 1) run_.final_burst.scale_after = scale;
  run_.series.scales.add(at, scale);
}

// The scaler is still looking for its first scale.
bool Follower::is_warming_up() const {
  return !run_.trained && run_.final_burst.skips.count <= longest_descent;
}

void Follower::note_applied() {
  run_.final_unstepped = 0;
  end_burst();
  run_.trained = true;
}

void Follower::end_burst() {
  if (run_.final_burst.skips.count > 0) {
    Burst& kept = run_.trained ? run_.longest_burst : run_.first_burst;
    if (run_.final_burst.skips.count > kept.skips.count) kept = run_.final_burst;
    run_.final_burst = {};
  }
  unchanged_ = 0;
  trouble_.end_skips();
}

void Follower::note_scaler_as_guard() {
  if (run_.dynamic == true && !run_.own) run_.tally.note_guard();
}

void Follower::restart(const Position& at) {
  const bool had_begun = run_.finite_losses.count + run_.bad_losses.count + run_.tally.steps() > 0;
  if (!had_begun && !run_.abort && run_.tally.skipped() <= 1) {
    // At most a line that somebody quoted above the log.
    run_.tally = {};
    run_.final_burst = {};
    run_.series.skips = run_.series.scales = {};
    run_.scale.reset();
    run_.highest_scale = 0;
  } else if (run_.restarts.count == 0 || run_.finite_losses.last.line > run_.restarts.last.line) {
    run_.restarts.add(at);
  }
  const bool rising = !run_.rises.empty() && !run_.rises.back().end;
  if (run_.abort || rising || run_.final_bad_losses.count + run_.final_burst.incurable.count > 0) {
    run_.losses_at_last_trouble = run_.finite_losses.count;
  }
  if (run_.abort) run_.earlier_abort = std::exchange(run_.abort, std::nullopt);
  if (rising) run_.rises.back().end = at;
  run_.losses_at_last_restart = run_.finite_losses.count;
  if (const Span bad = std::exchange(run_.final_bad_losses, {}); bad.count > 0) {
    run_.fatal_bad_losses = bad;
    run_.bad_losses.count -= std::min(bad.count, run_.bad_losses.count);
  }
  presumed_nans_ = 0;
  // A new launch's finite losses do not show that the last one survived its bad norms.
  note_scaler_as_guard();
  run_.tally.forget_unguarded_norms();
  had_bad_norm_ = false;
  run_.final_burst.ended_a_launch = run_.final_burst.skips.count > 0;
  end_burst();
  run_.trained = run_.must_fall = false;
  run_.final_bad_norms = run_.final_zero_norms = 0;
  run_.warnings = {};
  run_.skips_unlogged_until = 0;
  told_ = {};
  run_.recent.restart();
  run_.evaluations = {};
  trouble_ = {};
  copies_.restart();
  trends_ = {};
  other_losses_.clear();
  epoch_ = counter_ = -1;
}

Run Follower::finish() && {
  settle_skip(std::nullopt, std::nullopt);
  note_scaler_as_guard();
  // Our own scaler has said whether it stopped, and its patience may not be the default.
  if (!run_.own) {
    run_.would_stop = trouble_.would_stop(run_);
  } else if (run_.abort) {
    run_.would_stop = run_.abort->at;
  }
  // No more samples will come, so a few will do if they are far worse than the run has ever been.
  Trend& loss = trends_.loss;
  run_.rising = std::max(loss.score, trends_.log_norm.score) >= 3 ||
                run_.recent.loss_leap.is_going_on() || run_.recent.norm_leap.is_going_on();
  if (loss.score >= 3 && loss.now - loss.highest > std::abs(loss.highest)) {
    loss.alarmed = true;
    take_trends(run_.finite_losses.last);
  }
  for (const auto& [shape, other] : other_losses_) {
    // A small part of the loss may rise by many times and do no harm.
    const Trend& trend = other.trends.loss;
    if (trend.score >= 3 && trend.now - trend.usual > std::abs(run_.last_loss) &&
        run_.is_near_the_end(other.records_before))
      run_.other_rise = other.at;
  }
  return std::move(run_);
}

}  // namespace scalekeeper::analysis
