// Follows the losses and gradient norms of those lines that report progress, and their trends.
#include <algorithm>
#include <cmath>
#include <utility>

#include "analysis/log/follower.hpp"

namespace scalekeeper::analysis {
namespace {

constexpr std::size_t rises_kept = 4;

// The Hugging Face Trainer rounds to four places, so a loss below this may really reach 0.
constexpr double almost_zero = 1e-3;
constexpr double small_loss = 0.5;

}  // namespace

void Follower::take_norm(const Event& record, const Position& at) {
  const double norm = record[Field::norm];
  has_new_norm_ = true;
  run_.missing_norms.end();
  run_.one_step_norms =
      record.has(Field::rate) || record.has(Field::nans) || record.has(Field::own);
  run_.has_epoch_length = record.has(Field::length);
  // A norm that has never changed is one that was clipped.
  norm_varies_ =
      norm_varies_ || (norm != last_norm_ && last_norm_ > 0 && std::isfinite(norm + last_norm_));
  norm == last_norm_&& norm_varies_ ? run_.equal_norms.add() : run_.equal_norms.end();
  run_.has_fresh_norm = std::exchange(last_norm_, norm) != norm && norm > 0 && std::isfinite(norm);
  run_.final_zero_norms = norm == 0 ? run_.final_zero_norms + 1 : 0;
  run_.recent.norms.add(!std::isfinite(norm));
  if (std::isfinite(norm)) {
    if (std::exchange(run_.final_bad_norms, 0) > 0 && run_.final_burst.of_norms) note_applied();
    run_.trained = run_.trained || run_.final_burst.skips.count == 0;
    run_.series.norms.add(at, norm);
    run_.recent.norm_leap.add(norm);
    if (trends_.log_norm.score == 0) norm_rise_start_ = at;
    trends_.observe_norm(at.step.value_or(0), norm, pace_);
    return;
  }
  // Our own record says whether the step was skipped.
  if (record.has(Field::own)) return;
  ++run_.final_bad_norms;
  run_.tally.count_bad_norm();
  Burst& burst = run_.final_burst;
  if (quiet_ > 1 || burst.skips.count < run_.final_bad_norms) {
    burst.of_norms = burst.of_norms || burst.skips.count == 0;
    add_skips(at, 1, run_.dynamic == true && record.has(Field::scale) ? run_.scale : std::nullopt);
  }
}

// The Hugging Face Trainer logs a loss that is not finite as 0, and so do the tools built on it.
// Many other losses are 0 before training starts, or for some batches.
Follower::Loss Follower::kind_of(const Event& record, bool has_norm) const {
  const double loss = record[Field::loss];
  if (!std::isfinite(loss)) return Loss::bad;
  if (loss != 0 || record.has(Field::own)) return Loss::finite;
  if (has_norm && !std::isfinite(last_norm_)) return Loss::bad;
  if (run_.own) return Loss::finite;
  // DeepSpeed repeats its last good norm on a skip, so only a fresh one vouches for a loss of 0.
  if (has_norm && (run_.has_fresh_norm || last_norm_ == 0)) return Loss::finite;
  // The learning rate does not move while every step is skipped.
  if (run_.last_nonzero_loss == 0) return run_.zero_rates.count() > 1 ? Loss::bad : Loss::finite;
  const bool is_sudden = std::abs(run_.last_nonzero_loss) > almost_zero && !run_.has_negative_loss;
  return is_sudden ? Loss::doubtful_zero : Loss::finite;
}

void Follower::take_loss(const Event& record, const Position& at) {
  const bool has_norm = record.has(Field::loss) && std::exchange(has_new_norm_, false);
  const auto nans = static_cast<std::uint64_t>(record.get(Field::nans).value_or(0));
  if (nans >= enough_skips || (nans > 0 && ends_skipped_)) {
    add_bad_losses(at, nans);
    return;
  }
  if (nans > 0) run_.bad_losses.add(at, nans);
  if (!record.has(Field::loss)) return;
  const double loss = record[Field::loss];
  // Megatron's placeholder, for an interval in which no step was applied.
  if (loss == 0 && record.has(Field::nans) && run_.last_window.skipped >= run_.last_window.steps)
    return;
  // The Hugging Face Trainer's mean leaves out the NaN losses that our scaler has just told of.
  if (run_.own && record.has(Field::rate) && ends_skipped_ && loss != 0 && std::isfinite(loss) &&
      run_.final_bad_losses.count > 0 && run_.final_burst.skips.count >= enough_skips)
    return;

  if (run_.finite_losses.count + run_.bad_losses.count > 0 &&
      clock_.elapsed() > elapsed_at_last_loss_)
    run_.stride = clock_.elapsed() - elapsed_at_last_loss_;
  elapsed_at_last_loss_ = clock_.elapsed();
  run_.missing_losses.end();
  if (run_.finite_losses.count == 0) run_.missing_losses = {};
  const Loss kind = kind_of(record, has_norm);
  // Zeros that came and went before are what this loss does.
  kind == Loss::doubtful_zero ? zero_losses_.add() : zero_losses_.end();
  const bool may_be_nan = kind == Loss::doubtful_zero && zero_losses_.is_unusual(1);
  run_.zero_meant_nan = loss == 0 && !run_.own && (may_be_nan || kind == Loss::bad);
  if (loss != 0 || run_.last_nonzero_loss != 0) run_.recent.zeros.add(kind == Loss::doubtful_zero);
  if (!may_be_nan) run_.recent.losses.add(kind == Loss::bad);
  if (may_be_nan || kind == Loss::bad) {
    add_bad_losses(at, 1);
    if (may_be_nan) ++presumed_nans_;
    // With finite gradients the step is applied, also by our scaler.
    if (record.has(Field::norm) && run_.has_fresh_norm) trouble_.end_bad_losses();
  } else {
    add_finite_loss(record, at);
  }
}

void Follower::add_finite_loss(const Event& record, const Position& at) {
  const double loss = record[Field::loss];
  bad_losses_before_round_.count = 0;
  if (run_.final_bad_losses.count > 0) {
    bad_losses_before_round_ = run_.final_bad_losses;
    end_bad_losses();
    const bool scale_is_stuck = run_.final_burst.incurable.count > 0 && run_.dynamic == true;
    if (!scale_is_stuck && !run_.tally.has_counter() && run_.final_bad_norms == 0) note_applied();
  }
  // The weights have survived an earlier step whose norm was not finite.
  if (had_bad_norm_ && loss != 0) run_.tally.note_guard();
  had_bad_norm_ = run_.tally.has_bad_norms();

  // Zeros before a loss of the usual size only stood in for it, and are no level to rise from.
  // Nor is the sum of the other parts, when one more is switched on.
  const double parts = record.get(Field::parts).value_or(0);
  const bool has_new_level = (run_.last_nonzero_loss == 0 && std::abs(loss) >= small_loss) ||
                             (parts > most_parts_ && loss > 1.5 * run_.last_loss);
  most_parts_ = std::max(most_parts_, parts);
  if (run_.finite_losses.count == 0 || has_new_level) run_.first_loss = loss;
  if (run_.finite_losses.count > 0 && has_new_level) {
    trends_ = {};
    run_.equal_losses = {};
    run_.recent.forget_losses();
    run_.must_fall = run_.finite_losses.count > 1;
  }
  const bool is_repeat = run_.finite_losses.count > 0 && loss == run_.last_loss;
  is_repeat ? run_.equal_losses.add() : run_.equal_losses.end();
  run_.loss_before_last = std::exchange(run_.last_loss, loss);
  if (loss != 0) run_.last_nonzero_loss = loss;
  run_.has_negative_loss = run_.has_negative_loss || loss < 0;
  run_.finite_losses.add(at);
  run_.series.losses.add(at, loss);
  // A progress bar shows one loss until the next is logged.
  if (is_repeat && record.has(Field::bar)) return;
  run_.recent.add_loss(loss);
  if (trends_.loss.score == 0) loss_rise_start_ = at;
  // A loss that starts at 0, as GRPO's does, can only rise. It matters once it is no longer small.
  const bool began_at_zero = std::abs(run_.first_loss) < 1e-6;
  trends_.observe_loss(at.step.value_or(0), began_at_zero ? std::max(loss, small_loss) : loss,
                       pace_);
}

void Follower::end_bad_losses() {
  // A zero is taken for a NaN only if the loss never comes back.
  const std::uint64_t zeros =
      std::min(std::exchange(presumed_nans_, 0), run_.final_bad_losses.count);
  run_.bad_losses.count -= zeros;
  const std::uint64_t all = std::exchange(run_.final_bad_losses, {}).count;
  const std::uint64_t count = all - zeros;
  run_.longest_recovered_bad_losses = std::max(run_.longest_recovered_bad_losses, count);
  if (all > 2) run_.losses_at_last_trouble = run_.finite_losses.count;
  trouble_.end_bad_losses();
}

void Follower::add_bad_losses(const Position& at, std::uint64_t count) {
  trouble_.add_bad_losses(
      at, count,
      {run_.trained ||
           run_.finite_losses.count > run_.losses_at_last_restart + run_.final_burst.skips.count,
       run_.scale});
  run_.final_bad_losses.add(at, count);
  run_.bad_losses.add(at, count);
  run_.series.nans.add(at, 0);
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
