// Follows the lines that report progress: their launch, counters and scale.
#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "analysis/log/follower.hpp"

namespace scalekeeper::analysis {
namespace {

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

}  // namespace scalekeeper::analysis
