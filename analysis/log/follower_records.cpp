// Follows the lines that report progress: counters, norms, losses and their trends.
#include <algorithm>
#include <cmath>
#include <utility>

#include "analysis/log/follower.hpp"

namespace scalekeeper::analysis {
namespace {

constexpr std::size_t rises_kept = 4;

}  // namespace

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

}  // namespace scalekeeper::analysis
