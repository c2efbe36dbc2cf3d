#include "analysis/log/follower.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "scaler/policy.hpp"

namespace scalekeeper::analysis {
namespace {

const auto patience = static_cast<std::uint64_t>(Config{}.patience);
// A scaler without a floor is held to ours.
const double lowest_useful_scale = std::ldexp(1, Policy{}.min_exponent);
// Halving from 2^32 to a floor of 1 takes about this many skips.
constexpr std::uint64_t longest_descent = 34;
// No framework grows its scale within fewer steps by default.
constexpr std::uint64_t shortest_window = 16;
constexpr std::size_t rises_kept = 4;

}  // namespace

Follower::Follower()
    : referee_({.min_scale = 1, .max_scale = 1, .on_failure = OnFailure::return_decision},
               nullptr) {}

void Follower::follow(std::span<const Event> events) {
  calibrate(events);
  for (const Event& event : events) take(event);
}

// The live detector sees every step. A log shows fewer, so each sample must count for more.
void Follower::calibrate(std::span<const Event> events) {
  copies_.survey(events);
  if (calibrated_) return;
  std::vector<double> steps;
  int losses = 0;
  for (const Event& event : events) {
    if (!event.has(Field::loss)) continue;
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
  if (event.has(Field::fp16)) run_.dynamic = event[Field::fp16] == 1;
  if (event.is_progress() || event.meaning == Meaning::abort || event.meaning == Meaning::start)
    settle_skip(std::nullopt, run_.scale);
  if (event.is_skip()) {
    take_skip(event);
  } else if (event.meaning <= Meaning::filtered_loss) {
    take_record(event);
  } else if (event.meaning == Meaning::abort) {
    if (!run_.abort) run_.abort = {event.cause, clock_.at(event)};
    since_abort_ = 0;
  } else if (event.meaning == Meaning::start) {
    restart(clock_.at(event));
  } else {
    const bool grew = event.has(Field::from) && event[Field::scale] > event[Field::from];
    if (grew || event.meaning != Meaning::scale_set) {
      settle_skip(std::nullopt, run_.scale);
    } else {
      settle_skip(event.get(Field::from), event.get(Field::scale));
    }
    if (event.meaning != Meaning::scale_set) run_.dynamic = event.meaning == Meaning::dynamic_scale;
    if (grew) note_applied();
    if (event.has(Field::scale)) set_scale(event[Field::scale], clock_.at(event));
  }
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
  numbered_skips_ = numbered_skips_ || skip.meaning == Meaning::numbered_skip;
  if (skip.has(Field::scale) && !run_.dynamic) run_.dynamic = true;
  if (numbered_skips_ && skip.meaning == Meaning::skip_detail) {
    // The skip is counted already, and this line adds its scales.
    settle_skip(skip.get(Field::from), skip[Field::scale]);
    set_scale(skip[Field::scale], clock_.at(skip));
    return;
  }
  if (!copies_.is_new(skip)) return;
  settle_skip(std::nullopt, run_.scale);

  Position at = clock_.next_skip(skip);
  if (skip.meaning == Meaning::numbered_skip) {
    at = {skip.line, static_cast<std::uint64_t>(skip[Field::id]), skip[Field::id]};
    const Span& before = run_.final_burst.skips;
    if (before.count > 0 && before.last.x + 1 < at.x) note_applied();
  } else if (grew_back(skip, at)) {
    note_applied();
  }
  run_.tally.count_line();
  open_skip_ = at;
  if (skip.meaning != Meaning::numbered_skip)
    settle_skip(skip.get(Field::from), skip.get(Field::scale));
}

void Follower::settle_skip(std::optional<double> from, std::optional<double> to) {
  const std::optional<Position> at = std::exchange(open_skip_, std::nullopt);
  if (!at) return;
  if (from) set_scale(*from, *at);
  add_skips(*at, 1, to);
}

void Follower::add_skips(const Position& at, std::uint64_t count,
                         std::optional<double> scale_after) {
  Burst& burst = run_.final_burst;
  if (burst.skips.count == 0) burst.scale_before = run_.scale;
  usual_quiet_ = burst.skips.count == 0 ? 0 : std::max(usual_quiet_, quiet_);
  quiet_ = 0;
  burst.skips.add(at, count);

  // Hysteresis also leaves a scale unchanged, but not for long.
  unchanged_ = scale_after && scale_after == run_.scale ? unchanged_ + count : 0;
  bool incurable = run_.dynamic == false;
  if (scale_after) {
    if (unchanged_ >= patience && burst.incurable.count == 0 &&
        *scale_after > run_.floor.value_or(1)) {
      burst.incurable.add(at, unchanged_ - count);
      strike(at, unchanged_ - count, 1);
      run_.floor = scale_after;
    }
    incurable = incurable || *scale_after < lowest_useful_scale ||
                (unchanged_ > 0 && *scale_after <= run_.floor.value_or(1));
  } else {
    incurable = incurable || (!run_.dynamic && run_.trained) || burst.skips.count > longest_descent;
  }
  if (incurable) burst.incurable.add(at, count);
  if (incurable || run_.final_bad_losses.count > 0) {
    strike(at, count, run_.final_bad_losses.count > 0 ? NAN : 1);
  } else {
    unjudged_ += count;
  }
  run_.skips.add(at, (run_.scale ? run_.scale : scale_after).value_or(0));
  if (scale_after) set_scale(*scale_after, at);
}

void Follower::set_scale(double scale, const Position& at) {
  run_.scale = scale;
  if (run_.final_burst.skips.count > 0 && quiet_ <= 1) run_.final_burst.scale_after = scale;
  run_.scales.add(at, scale);
}

// A summary, or somebody's prose, among the losses that the training loop prints.
bool Follower::is_stray_loss(const Event& record) {
  if (!record.has(Field::loss) || !std::isfinite(record[Field::loss])) return false;
  shape_run_ = record.shape == last_shape_ ? shape_run_ + 1 : 1;
  last_shape_ = record.shape;
  if (shape_run_ == 3) usual_shape_ = record.shape;
  return usual_shape_ != 0 && record.shape != usual_shape_ && !record.has(Field::step);
}

// The counter is back at its start, and so is the loss.
bool Follower::is_rerun(const Event& record, const Position& before) const {
  if (!record.has(Field::tick) || !record.has(Field::loss) ||
      !(clock_.at(record).step < before.step))
    return false;
  return std::abs(record[Field::loss] - run_.first_loss) <
         std::abs(run_.last_loss - run_.first_loss) / 4;
}

void Follower::take_record(const Event& record) {
  if (is_stray_loss(record)) return;
  const Position before = clock_.at(record);
  clock_.read(record);
  if (!record.is_progress()) return;
  const Position at = clock_.at(record);
  if (is_rerun(record, before)) restart(at);
  const std::optional<Window> window =
      record.has(Field::step) ? run_.tally.close_window(record) : std::nullopt;
  const bool copy =
      record.has(Field::loss) ? is_another_copy(record) : !window && record.has(Field::step);
  if (!copy) {
    copies_.note_progress();
    ++quiet_;
    // Other processes print a line or two after one has aborted.
    if (run_.abort && ++since_abort_ > 2) restart(at);
  }
  if (window) take_window(record, *window, at);
  if (copy) {
    // One process's bad loss spoils the step for all.
    if (record.has(Field::loss) && !std::isfinite(record[Field::loss]) &&
        run_.final_bad_losses.count == 0) {
      run_.final_bad_losses = bad_losses_before_round_;
      add_bad_losses(at, 1);
    }
    return;
  }
  if (record.has(Field::scale)) set_scale(record[Field::scale], at);
  take_norm(record, at);
  take_loss(record, at);
  take_trends(at);
  // Without a count of steps, a burst is over when more has been printed than ever within it.
  const bool skips_show =
      bad_norms_ == 0 && run_.final_bad_losses.count == 0 && !run_.tally.has_counter();
  if (skips_show && quiet_ > (2 * usual_quiet_) + (run_.final_burst.skips.count > 1 ? 2 : 8))
    note_applied();
}

bool Follower::is_another_copy(const Event& record) {
  const std::optional<double> step = record.has(Field::step)   ? record.get(Field::step)
                                     : record.has(Field::tick) ? record.get(Field::tick)
                                                               : record.get(Field::bar);
  if (step || record.source == 0) {
    const std::pair now(record.get(Field::epoch), step);
    return std::exchange(round_, now) == now && step;
  }
  const bool first = round_sources_.empty();
  if (round_sources_.size() < (1U << 16) && round_sources_.insert(record.source).second)
    return !first;
  round_sources_ = {record.source};
  return false;
}

void Follower::take_window(const Event& record, const Window& window, const Position& at) {
  if (window.went_back) restart(at);
  run_.last_window = window;
  // fairseq's count leaves skipped steps out, so any advance was applied.
  const bool counts_skips = record.has(Field::total) || record.has(Field::recent);
  const bool some_applied = counts_skips ? window.steps > window.skipped : window.steps > 0;
  if (record.has(Field::scale) && window.unprinted > 0 && !run_.dynamic) run_.dynamic = true;
  const auto add_unprinted = [&] {
    if (window.unprinted > 0) add_skips(at, window.unprinted, record.get(Field::scale));
  };
  // Megatron leaves out the norm when the latest step was skipped.
  ends_skipped_ = !some_applied || (window.skipped > 0 && record.has(Field::nans) &&
                                    !record.has(Field::norm) && !run_.norms.buckets().empty());
  if (ends_skipped_) {
    if (some_applied) note_applied();
    add_unprinted();
    return;
  }
  add_unprinted();
  note_applied();
}

void Follower::take_norm(const Event& record, const Position& at) {
  if (!record.has(Field::norm)) return;
  const double norm = record[Field::norm];
  if (std::isfinite(norm)) {
    if (bad_norms_ > 0) note_applied();
    run_.trained = run_.trained || run_.final_burst.skips.count == 0;
    bad_norms_ = 0;
    run_.norms.add(at, norm);
    if (trends_.log_norm.score == 0) norm_rise_start_ = at;
    trends_.observe_norm(at.step.value_or(0), norm, pace_);
    return;
  }
  ++bad_norms_;
  run_.tally.count_bad_norm();
  if (quiet_ > 1 || run_.final_burst.skips.count == 0 ||
      (bad_norms_ > run_.final_burst.skips.count))
    add_skips(at, 1, std::nullopt);
}

void Follower::take_loss(const Event& record, const Position& at) {
  const bool all_skipped =
      record.has(Field::recent) && run_.last_window.skipped >= run_.last_window.steps;
  const auto nans = static_cast<std::uint64_t>(record.get(Field::nans).value_or(0));
  if (nans >= patience || (nans > 0 && ends_skipped_)) {
    add_bad_losses(at, nans);
    return;
  }
  if (nans > 0) run_.bad_losses.add(at, nans);
  if (!record.has(Field::loss)) return;
  const double loss = record[Field::loss];
  if (loss == 0 && all_skipped && record.has(Field::nans)) return;  // Megatron's placeholder.

  // DeepSpeed repeats its last good norm on a skip, so only a fresh one vouches for a loss of 0.
  const bool vouched = record.has(Field::norm) && bad_norms_ == 0 && quiet_ > 1;
  // The Trainer rounds to four places, so a loss that was almost 0 may really have got there.
  const bool sudden = run_.finite_losses.count == 0 || std::abs(run_.last_loss) > 1e-3;
  const bool hidden_nan = loss == 0 && sudden && record.meaning == Meaning::filtered_loss &&
                          !vouched &&
                          (record.has(Field::norm) ? run_.final_burst.skips.count > 0 : true);
  run_.zero_meant_nan = run_.zero_meant_nan || hidden_nan;
  if (hidden_nan || !std::isfinite(loss)) {
    add_bad_losses(at, 1);
    return;
  }
  bad_losses_before_round_ = std::exchange(run_.final_bad_losses, {});
  if (bad_losses_before_round_.count > 0 && run_.final_burst.incurable.count == 0) note_applied();
  unjudged_ = 0;
  if (run_.finite_losses.count == 0) run_.first_loss = loss;
  run_.equal_losses = loss == run_.last_loss ? run_.equal_losses + 1 : 1;
  run_.last_loss = loss;
  run_.finite_losses.add(at);
  run_.losses.add(at, loss);
  if (trends_.loss.score == 0) loss_rise_start_ = at;
  trends_.observe_loss(at.step.value_or(0), Loss(loss).sum, pace_);
}

void Follower::add_bad_losses(const Position& at, std::uint64_t count) {
  // A log that prints no skips still had one for each such loss.
  const bool skips_unseen = run_.final_burst.skips.count == 0;
  strike(at, skips_unseen ? count : std::exchange(unjudged_, 0), NAN);
  run_.final_bad_losses.add(at, count);
  run_.bad_losses.add(at, count);
  run_.nans.add(at, 0);
}

void Follower::take_trends(const Position& at) {
  std::vector<Rise>& rises = run_.rises;
  const bool open = !rises.empty() && !rises.back().end;
  const std::optional<Divergence> now = trends_.divergence();
  if (!now) {
    if (open) rises.back().end = at;
    return;
  }
  const Rise rise{*now, now->in_loss ? loss_rise_start_ : norm_rise_start_, std::nullopt};
  if (!open && rises.size() < rises_kept) rises.push_back(rise);
  if (!open || rises.back().figures.in_loss == now->in_loss) {
    // A rise is told by its highest level.
    if (!open || now->now > rises.back().figures.now) rises.back() = rise;
  }
}

void Follower::strike(const Position& at, std::uint64_t count, Loss loss) {
  for (count = std::min(count, patience); count > 0 && !run_.would_stop; --count) {
    referee_has_strikes_ = true;
    if (referee_.step(Evidence::of_flag(true, loss)).action == Action::failed) run_.would_stop = at;
  }
}

void Follower::note_applied() {
  end_burst();
  run_.trained = true;
}

void Follower::end_burst() {
  if (run_.final_burst.skips.count > 0) {
    Burst& kept = run_.trained ? run_.longest_burst : run_.first_burst;
    if (run_.final_burst.skips.count > kept.skips.count) kept = run_.final_burst;
    run_.final_burst = {};
  }
  unchanged_ = unjudged_ = 0;
  if (run_.final_bad_losses.count > 0) return;
  if (run_.would_stop) {
    referee_.reset();
  } else if (referee_has_strikes_) {
    (void)referee_.step(Evidence::of_flag(false));
  }
  referee_has_strikes_ = false;
  run_.would_stop.reset();
}

void Follower::restart(const Position& at) {
  const bool had_begun = run_.finite_losses.count + run_.bad_losses.count + run_.tally.steps() > 0;
  if (!had_begun && !run_.abort && run_.tally.skipped() <= 1) {
    // At most a line that somebody quoted above the log.
    run_.tally = {};
    run_.final_burst = {};
    run_.skips = run_.scales = {};
    run_.scale.reset();
  } else if (run_.restarts.count == 0 || run_.finite_losses.last.line > run_.restarts.last.line) {
    run_.restarts.add(at);
  }
  const bool rising = !run_.rises.empty() && !run_.rises.back().end;
  if (run_.abort || rising || run_.final_bad_losses.count + run_.final_burst.incurable.count > 0) {
    run_.losses_at_last_trouble = run_.finite_losses.count;
  }
  if (run_.abort) run_.earlier_abort = std::exchange(run_.abort, std::nullopt);
  if (rising) run_.rises.back().end = at;
  run_.final_bad_losses = {};
  end_burst();
  copies_.restart();
  trends_ = {};
  usual_shape_ = shape_run_ = 0;
  bad_norms_ = 0;
}

Run Follower::finish() && {
  settle_skip(std::nullopt, run_.scale);
  // No more samples will come, so a few will do if they are far worse than the run has ever been.
  Trend& loss = trends_.loss;
  run_.rising = std::max(loss.score, trends_.log_norm.score) >= 3;
  if (loss.score >= 3 && loss.now - loss.highest > std::abs(loss.highest)) {
    loss.alarmed = true;
    take_trends(run_.finite_losses.last);
  }
  return std::move(run_);
}

}  // namespace scalekeeper::analysis
