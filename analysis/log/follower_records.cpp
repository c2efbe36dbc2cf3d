// Follows the lines that report progress: counters, norms, losses and their trends.
#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "analysis/log/follower.hpp"

namespace scalekeeper::analysis {
namespace {

constexpr std::size_t rises_kept = 4;

// The Hugging Face Trainer rounds to four places, so a loss below this may really reach 0.
constexpr double almost_zero = 1e-3;
constexpr double small_loss = 0.5;

// The record's own count of steps, batches or the like, or -1.
double counter_of(const Event& record) {
  return record.has(Field::step)   ? record[Field::step]
         : record.has(Field::tick) ? record[Field::tick]
         : record.has(Field::bar)  ? record[Field::bar]
                                   : -1;
}

bool is_power_of_two(double value) {
  int exponent = 0;
  return std::frexp(value, &exponent) == 0.5;
}

}  // namespace

// A summary, a second series or somebody's prose, among the losses that the training loop prints.
// Another kind of line takes over once it has shown three losses in a row.
bool Follower::is_stray_loss(const Event& record) {
  if (!record.has(Field::loss) || !std::isfinite(record[Field::loss])) return false;
  if (record.shape != usual_shape_ && !keys_vary_ && !record.has(Field::step)) {
    if (std::exchange(other_shape_, record.shape) != record.shape) other_shape_count_ = 0;
    if (std::exchange(other_loss_, record[Field::loss]) != record[Field::loss])
      ++other_shape_count_;
    const bool is_first =
        run_.finite_losses.count == run_.losses_at_last_restart && run_.restarts.count > 0;
    if (other_shape_count_ < 3 && !is_first) {
      OtherLoss& other = other_losses_[record.shape];
      other.trends.observe_loss(clock_.at(record).step.value_or(0), record[Field::loss], pace_);
      other.at = clock_.at(record);
      other.records_before = run_.records.count;
      return true;
    }
    usual_shape_ = record.shape;
  }
  other_shape_count_ = 0;
  return false;
}

bool Follower::is_new_launch(const Event& record) {
  const double epoch = std::exchange(epoch_, announced_epoch_);
  const double counter = std::exchange(counter_, counter_of(record));
  if (first_epoch_ < 0) first_epoch_ = epoch_;
  const bool went_back = counter_ >= 0 && counter_ < counter;
  if (epoch_ < epoch || (went_back && epoch_ == epoch)) ++run_.steps_back;
  // A slow process may still print the end of the epoch before.
  if (epoch_ < epoch)
    return epoch - epoch_ > 1 || (epoch_ <= first_epoch_ + 0.5 && counter_ <= counter);
  if (!went_back || epoch_ > epoch || record.has(Field::step)) return false;

  // The counter alone cannot tell a new launch from a new epoch, but the loss can.
  const double loss = record[Field::loss];
  // A progress bar that is reset for the next epoch still shows the last loss.
  if (counter_ == 0 && record.get(Field::bar) == 0) return false;
  // A run that has lost all its progress begins every epoch near its first loss.
  const bool has_moved =
      !counts_within_epochs_ || std::abs(loss - run_.last_loss) > std::abs(run_.last_loss) / 4;
  const bool is_back_at_start = has_moved && std::abs(loss - run_.first_loss) <
                                                 std::abs(run_.last_loss - run_.first_loss) / 4;
  const bool jumped = loss - run_.last_loss > std::abs(run_.last_loss) / 2;
  const bool recovered = run_.final_bad_losses.count > 1 && std::isfinite(loss);
  if (counter_ > counter / 2) return is_back_at_start && jumped;
  if (is_back_at_start || recovered || (jumped && !counts_within_epochs_)) return true;
  counts_within_epochs_ = true;
  return false;
}

void Follower::take_record(const Event& record) {
  if (record.has(Field::epoch)) announced_epoch_ = record[Field::epoch];
  if (record.has(Field::trouble)) take_trouble_count(record);
  if (record.has(Field::rate))
    record[Field::rate] == 0 ? run_.zero_rates.add() : run_.zero_rates.end();
  if (record.has(Field::no_loss)) run_.missing_losses.add();
  take_warnings(record);
  if (is_stray_loss(record)) return;
  clock_.read(record);
  const Position at = clock_.at(record);
  if (!record.is_progress()) {
    // Before the first loss, a scale on a line of its own is a setting.
    if (record.has(Field::scale) && run_.records.count > 0) take_scale(record, at);
    return;
  }
  if (record.has(Field::loss) && is_new_launch(record)) {
    const bool jumped = record[Field::loss] > run_.last_loss + (std::abs(run_.last_loss) / 2) &&
                        record[Field::loss] > run_.first_loss + (std::abs(run_.first_loss) / 2);
    // A line that shows no step still has the last launch's.
    restart(record.has_counter() ? at : Position{at.line, std::nullopt, at.x});
    run_.must_fall = jumped && announced_epoch_ < 0;
    epoch_ = announced_epoch_;
    counter_ = counter_of(record);
  }
  if (record.has(Field::loss)) run_.ends_in_bad_mean = record.has(Field::bad_mean);
  const std::optional<Window> window =
      record.has(Field::step) ? run_.tally.close_window(record) : std::nullopt;
  const bool copy = record.has(Field::loss)
                        ? is_another_copy(record)
                        : !window && record.has(Field::step) && !record.has(Field::norm);
  if (!copy) {
    copies_.note_progress();
    run_.records.add(at);
    // Where nothing counts steps or epochs, each line stands for at least one step.
    run_.counts_steps = at.step.has_value();
    run_.recent.set_time(run_.counts_steps || announced_epoch_ >= 0 ? clock_.elapsed()
                                                                    : run_.records.count);
    ++quiet_;
    // Other processes print a line or two after one has aborted.
    if (run_.abort && std::isfinite(record.get(Field::loss).value_or(0)) && ++since_abort_ > 2)
      restart(at);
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
  if (record.has(Field::scale)) take_scale(record, at);
  if (record.has(Field::norm)) take_norm(record, at);
  if (record.has(Field::no_norm) && record.has(Field::loss) && !run_.series.norms.buckets().empty())
    run_.missing_norms.add();
  take_loss(record, at);
  take_trends(at);
  if (burst_is_over()) note_applied();
}

// Without a count of skips, a burst is over when more has been printed than ever within it.
bool Follower::burst_is_over() const {
  const std::uint64_t skips = run_.final_burst.skips.count;
  if (skips == 0 && run_.trained) return false;
  if (run_.final_bad_norms > 0 || run_.final_bad_losses.count > 0 || run_.tally.has_counter())
    return false;
  // Where every step has a line, the gaps between skips in a row are all the same.
  const bool may_show_each_step = run_.stride == 1 || (!run_.counts_steps && run_.dynamic != true);
  if (skips > 1 && may_show_each_step && quiet_ > std::max<std::uint64_t>(least_quiet_, 1))
    return true;
  // No step takes this many micro-batches. A few dozen may be one, unless the loss falls.
  const double spanned =
      clock_.elapsed() > 0 ? run_.records.last.x - run_.final_burst.skips.first.x : 0;
  const double apart = spanned / static_cast<double>(std::max<std::uint64_t>(skips, 1));
  if (skips > 0 && run_.dynamic != true &&
      (apart > 256 || (apart > 16 && run_.recent.loss_falls(16))))
    return true;
  return quiet_ > (2 * most_quiet_) + (skips > 1 ? 2 : skips == 1 ? 8 : 2);
}

bool Follower::is_another_copy(const Event& record) {
  const double counter = counter_of(record);
  // Some trainers repeat a step's loss in a line of details, which has no counter.
  const auto shown = std::bit_cast<std::uint64_t>(record[Field::loss]);
  if (std::exchange(counted_loss_, counter >= 0 ? std::optional(shown) : std::nullopt) == shown &&
      counter < 0)
    return true;
  if (counter >= 0 || record.source == 0) {
    const std::pair now(announced_epoch_, counter);
    const bool is_same_round = std::exchange(round_, now) == now && counter >= 0;
    // A rank prints once for each step, whatever the counter seems to say.
    if (is_same_round && !(record.has(Field::rank) && record.source == round_leader_ &&
                           record[Field::loss] != run_.last_loss))
      return true;
    round_leader_ = record.source;
    return false;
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
  if (window.skipped > 0 && !run_.own) run_.tally.note_guard();
  // fairseq's count leaves skipped steps out, so any advance was applied.
  const bool counts_skips = record.has(Field::total) || record.has(Field::recent);
  const bool some_applied = counts_skips ? window.steps > window.skipped : window.steps > 0;
  if (record.has(Field::scale) && window.unprinted > 0 && !run_.dynamic) run_.dynamic = true;
  run_.recent.set_stride(window.steps);
  run_.recent.lose_steps(window.unprinted, is_warming_up());
  if (record.has(Field::unstepped)) {  // It is lost, but no overflow.
    run_.unstepped.add(at);
    ++run_.final_unstepped;
    end_burst();
    return;
  }
  const auto add_unprinted = [&] {
    if (window.unprinted == 0) return;
    if (run_.own) note_told(at.step.value_or(0), window.unprinted);
    add_skips(at, window.unprinted, record.get(Field::scale));
  };
  const bool has_bad_norm = !std::isfinite(record.get(Field::norm).value_or(0));
  // Megatron leaves out the norm when the latest step was skipped, and others show it as it was.
  ends_skipped_ = !some_applied ||
                  (window.skipped > 0 && record.has(Field::total) && has_bad_norm) ||
                  (window.skipped > 0 && record.has(Field::nans) && !record.has(Field::norm) &&
                   !run_.series.norms.buckets().empty());
  // Under DeepSpeed, Megatron's counters stay at 0 while every norm is NaN.
  if (window.skipped == 0 && !record.has(Field::own) && has_bad_norm) return;
  if (ends_skipped_) {
    // Our scaler's messages number the skips, so they show if the applied steps all came first.
    const Span& burst = run_.final_burst.skips;
    const bool is_unbroken =
        run_.own && burst.count > 0 &&
        burst.first.x + static_cast<double>(burst.count + window.unprinted) > at.x;
    if (some_applied && !is_unbroken) note_applied();
    add_unprinted();
    return;
  }
  add_unprinted();
  note_applied();
}

// It may count since the start or since the last line, or be a flag. It is harmless only if it has
// stopped at a value that neither of the last two would keep.
void Follower::take_trouble_count(const Event& record) {
  const double count = record[Field::trouble];
  const double before = std::exchange(last_trouble_count_, count);
  const auto stride = static_cast<double>(run_.stride);
  if (count > before) {
    const auto more = static_cast<std::uint64_t>(std::min(count - before, std::max(stride, 1.0)));
    run_.tally.count_implied(more);
    run_.recent.lose_steps(more, is_warming_up());
  }
  if (count != before || count == 1 || count == stride) take_unread(record);
}

void Follower::take_scale(const Event& record, const Position& at) {
  const double shown = record[Field::scale];
  const double known = run_.scale.value_or(0);
  // fairseq and Megatron round the scale, so 0.03125 shows as 0.031 or as 0.
  if (shown == 0 && !(run_.scale && known < 1e-30)) {
    // A message may have given the exact scale. One that these figures gave is out of date.
    if (known >= 0.5 || known == scale_in_figures_) run_.scale.reset();
    run_.scale_shown_as_zero = !run_.scale;
    return;
  }
  const bool is_rounded =
      shown != known && known < 1 && is_power_of_two(known) && std::abs(shown - known) <= known / 4;
  scale_in_figures_ = is_rounded ? known : shown;
  if (is_rounded) return;
  if (run_.scale && shown != known) run_.dynamic = true;
  if (shown > 0 && known >= 2 * shown && !run_.tally.shows_skips() && !run_.tally.has_counter()) {
    const auto halvings = static_cast<std::uint64_t>(std::log2(known) - std::log2(shown));
    run_.tally.count_implied(halvings);
    run_.recent.lose_steps(halvings, is_warming_up());
  }
  set_scale(shown, at);
}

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
