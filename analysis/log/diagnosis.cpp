// From what a run went through to a verdict, with advice in the live scaler's words.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <tuple>
#include <utility>

#include "analysis/log/explain.hpp"
#include "analysis/log/findings.hpp"
#include "analysis/log/quotes.hpp"

namespace scalekeeper::analysis {
namespace {

constexpr std::uint64_t fewest_losses = 4;
// A healthy run loses up to 2% of its steps, so a few in a short log can be chance.
constexpr std::uint64_t fewest_lost = 5;
// A falling loss vouches for the last steps if it shows within this many losses.
constexpr std::uint64_t last_losses = 16;
// Halving from PyTorch's first scale reaches 1 in this many steps.
constexpr std::uint64_t longest_search = 16;
constexpr std::uint64_t all_losses = UINT64_MAX;

constexpr std::string_view what_to_log =
    "Log the loss, the gradient norm, the loss scale and each skipped step, and include the end of "
    "the run. DeepSpeed prints skips only at log level INFO, and PyTorch's GradScaler never does.";

bool is_stalling(const Share& lost) { return lost.part >= fewest_lost && lost.exceeds(10); }
bool is_suspect(const Share& lost) {
  return is_stalling(lost) || (lost.part >= 3 && lost.exceeds(4));
}

class Diagnosis {
 public:
  explicit Diagnosis(Explanation& out) : out_(out), run_(out.run) {}

  void write() {
    out_.skipped_steps = run_.tally.skipped();
    tell_trouble(run_, out_.findings);
    judge();
    if (out_.verdict == Verdict::healthy) tell_why_normal(run_, out_.findings);
    const auto last_if_general = [](const Finding& each) {
      return std::tuple(each.at.line - 1, each.kind);
    };
    std::ranges::sort(out_.findings, {}, last_if_general);
  }

 private:
  void conclude(Verdict verdict, std::string summary, std::string advice) {
    out_.verdict = verdict;
    out_.summary = std::move(summary);
    out_.advice = std::move(advice);
    if (verdict < Verdict::diverging) out_.would_stop = run_.would_stop;
  }

  // The other frameworks all call their floor min_loss_scale.
  [[nodiscard]] Vocabulary vocabulary() const {
    return run_.own ? Vocabulary::native : Vocabulary::deepspeed;
  }

  [[nodiscard]] bool has_dynamic_scale() const { return run_.dynamic.value_or(false); }
  [[nodiscard]] bool diverging() const {
    return (!run_.rises.empty() && !run_.rises.back().end) || run_.warnings.diverging ||
           jumps_and_rises(run_);
  }
  [[nodiscard]] bool scale_collapsed() const {
    return !run_.own && run_.scale && *run_.scale < lowest_useful_scale;
  }

  // Some trainers log the mean norm of many steps, which one skip makes NaN.
  [[nodiscard]] bool norms_may_be_means() const { return !run_.one_step_norms && run_.stride > 1; }

  // The log ends in such norms, and the loss shows that steps are applied all the same.
  [[nodiscard]] bool ends_in_harmless_norms() const {
    const std::uint64_t stretch =
        std::max<std::uint64_t>(run_.final_bad_norms, run_.has_epoch_length ? enough_skips : 0);
    return run_.final_burst.of_norms && norms_may_be_means() && !run_.tally.shows_skips() &&
           (run_.has_epoch_length || run_.final_bad_norms >= enough_skips) &&
           run_.recent.loss_falls(std::min(stretch, last_losses));
  }

  // Between the last skips are steps, or lines with a loss, that show no skip.
  [[nodiscard]] bool burst_has_gaps() const {
    const Burst& burst = run_.final_burst;
    const double spanned =
        run_.counts_steps ? burst.skips.last.x - burst.skips.first.x
                          : static_cast<double>(run_.finite_losses.count - burst.losses_before);
    return spanned > 1.5 * static_cast<double>(burst.skips.count) && !run_.tally.has_counter();
  }

  void judge() {
    const Cause aborted = run_.abort ? run_.abort->cause : Cause::none;
    const Burst& burst = run_.final_burst;
    const bool learns_meanwhile =
        (burst.of_norms || !has_dynamic_scale()) &&
        run_.recent.loss_falls(run_.finite_losses.count - burst.losses_before);
    const bool no_step_applied = burst.incurable.count >= enough_skips && !learns_meanwhile &&
                                 (has_dynamic_scale() || burst.of_norms || !burst_has_gaps());
    const bool no_norm_finite =
        run_.final_bad_norms > longest_search && !has_dynamic_scale() && !learns_meanwhile;
    const std::string stalling = why_stalling();
    // In a run that keeps losing a few batches in a row, the last few are nothing new.
    const bool as_before = !run_.abort && !stalling.empty() &&
                           run_.final_bad_losses.count <= run_.longest_recovered_bad_losses;
    if ((run_.final_bad_losses.count >= 2 && !as_before) || aborted == Cause::nonfinite_loss) {
      conclude(Verdict::nonfinite_loss, "The loss itself is not finite, so no loss scale can help.",
               advice(Cause::nonfinite_loss));
    } else if (aborted == Cause::stuck_at_floor ||
               (has_dynamic_scale() && (no_step_applied || scale_collapsed()))) {
      conclude_stuck();
    } else if (aborted != Cause::none || no_step_applied || no_norm_finite) {
      conclude(
          Verdict::nonfinite_gradients,
          "The gradients are not finite step after step, and no dynamic loss scale is shown that "
          "could explain it.",
          advice(aborted == Cause::none ? Cause::nonfinite_gradients : aborted, vocabulary()));
    } else if (run_.final_unstepped >= fewest_lost) {
      conclude(Verdict::stalling, "The gradients are finite, but the optimizer does not run.",
               "Look for an exception from the optimizer's step that the loop catches, or for a "
               "path that calls unscale_() and update() without step().");
    } else if (diverging()) {
      conclude(
          Verdict::diverging,
          "Training is diverging. Any overflows and falling scale are a symptom, not the cause.",
          advice(Warning::diverging));
    } else if (!stalling.empty()) {
      out_.findings.push_back({"stalling", {}, stalling});
      conclude(Verdict::stalling, "Training goes on, but many of its steps are lost.",
               advice(Warning::stalling));
    } else {
      judge_health();
    }
  }

  void conclude_stuck() {
    const bool loss_seen = run_.finite_losses.count > 0 && run_.final_bad_losses.count == 0;
    conclude(
        Verdict::stuck_at_floor,
        fmt::format("The gradients overflow even at the lowest scale{}, so no step is applied.",
                    loss_seen ? ", though the logged loss is finite" : ""),
        (diverging() ? advice(Warning::diverging) + " " : "") +
            advice(Cause::stuck_at_floor, vocabulary()) +
            (run_.scale == 1 && !run_.own
                 ? " DeepSpeed's own scaler cannot go below 1; scalekeeper's can."
                 : ""));
  }

  // Where the log counts its steps and its skips, that is better evidence than a few samples.
  [[nodiscard]] bool counts_lost_steps() const {
    return run_.counts_steps && run_.tally.shows_skips() && run_.recent.lost_steps().whole > 0;
  }

  // Empty if it is not. One burst that is still open may be a failure or a passing search.
  [[nodiscard]] std::string why_stalling() const {
    const Burst& open = run_.final_burst;
    const auto has_recurred = [](const Share& lost, std::uint64_t at_the_end) {
      return is_stalling(lost) && lost.part >= at_the_end + 2;
    };
    if (const Share lost = run_.recent.lost_steps();
        run_.counts_steps &&
        has_recurred(lost, burst_has_gaps() && !open.of_norms ? 0 : open.skips.count))
      return fmt::format("{} of the last {} steps were skipped.", lost.part, lost.whole);
    if (run_.warnings.stalling)
      return fmt::format("The scaler's stalling warning still stands at {}.",
                         describe(*run_.warnings.stalling));
    if (counts_lost_steps() || run_.own) return "";
    if (const Share bad = run_.recent.losses.share();
        has_recurred(bad, run_.final_bad_losses.count) && (run_.stride <= 1 || bad.exceeds(4)))
      return fmt::format("{} of the last {} losses were not finite.", bad.part, bad.whole);
    if (const Share bad = run_.recent.norms.share();
        has_recurred(bad, run_.final_bad_norms) && !norms_may_be_means())
      return fmt::format("{} of the last {} gradient norms were not finite.", bad.part, bad.whole);
    return "";
  }

  void judge_health() {
    std::string doubt = doubt_about_skips();
    if (doubt.empty()) doubt = doubt_about_losses();
    if (run_.unread && run_.is_near_the_end(run_.unread->records_before)) {
      const Quote& quote = *run_.unread;
      out_.findings.push_back(
          {"unread", quote.at,
           fmt::format("Line {} was not understood: {}", quote.at.line, excerpt(quote.text))});
      if (doubt.empty()) doubt = "A line near the end speaks of trouble, and was not understood.";
    }
    if (run_.warnings.clipped) {
      conclude(Verdict::inconclusive,
               "Steps are applied, but the scaler warns that their gradients were clipped while "
               "still scaled.",
               "Unscale the gradients before clipping them.");
      return;
    }
    if (doubt.empty() && run_.evaluations.not_finite()) {
      conclude(Verdict::inconclusive,
               "The training loss is finite, but the last evaluation's is not.",
               "Check the weights and the running statistics, such as BatchNorm's, for NaN: a bad "
               "batch spoils the statistics even if its step is skipped. Check too that the "
               "evaluation set is not empty and has labels.");
      return;
    }
    if (!doubt.empty()) {
      conclude(Verdict::inconclusive, std::move(doubt), std::string(what_to_log));
      return;
    }
    conclude(Verdict::healthy,
             run_.tally.skipped() > 0
                 ? "This is normal. Steps are skipped now and then, and training goes on."
                 : "Training goes on, and the log shows no skipped step.",
             "");
  }

  // Each of these is empty if there is no doubt.
  [[nodiscard]] std::string doubt_about_skips() const {
    const Burst& burst = run_.final_burst;
    if (run_.final_bad_losses.count > 0)
      return "The log ends in one loss that is not finite. That may be one bad batch, or the start "
             "of a failure.";
    // Our scaler tells of bad batches itself.
    if (run_.ends_in_bad_mean && !run_.own)
      return "The last step's loss is finite, but the mean beside it is not. One bad batch is "
             "enough "
             "for that, and the log does not show how many there were.";
    if (run_.final_unstepped > 1) return "The log ends in steps whose optimizer did not run.";
    if (run_.records.last.step < run_.skips_unlogged_until && run_.skips_unlogged_until > 0)
      return "The scaler logs only some of the skips in a row, and the log ends before it shows "
             "that they have stopped.";
    const bool is_harmless = ends_in_harmless_norms();
    if (run_.final_bad_norms > 1 && !is_harmless)
      return "The log ends in gradient norms that are not finite, and does not show whether any "
             "steps between them are applied.";
    if (run_.final_bad_norms == 1 && !run_.tally.is_guarded() && !run_.own && !is_harmless)
      return "The last gradient norm is not finite, and the log shows nothing that skipped that "
             "step. If it was applied, it has ruined the weights.";
    if ((burst.skips.count > normal_burst || burst.incurable.count > 1) && !is_harmless) {
      return run_.trained
                 ? "The log ends in a burst of skips, before it shows whether training recovers."
                 : "The log ends while the scaler is still looking for a scale. So far that is "
                   "normal.";
    }
    const bool norms_are_means = is_harmless || (norms_may_be_means() && run_.has_epoch_length &&
                                                 run_.recent.loss_falls(all_losses));
    const bool samples_are_suspect = is_suspect(run_.recent.losses.share()) ||
                                     (is_suspect(run_.recent.norms.share()) && !norms_are_means);
    // A dynamic scale that lost many steps would have collapsed.
    const bool skips_are_suspect =
        is_suspect(run_.recent.lost_steps()) && (run_.counts_steps || !has_dynamic_scale());
    if (skips_are_suspect || (samples_are_suspect && !counts_lost_steps()))
      return "Several of the last steps were lost, and the log does not show how many in all.";
    const bool fell_in_silence = run_.scale &&
                                 *run_.scale <= std::min(1.0, run_.highest_scale / 256) &&
                                 !run_.tally.shows_skips() && !run_.recent.loss_falls(last_losses);
    if (!run_.own && (run_.scale_shown_as_zero || scale_collapsed() || fell_in_silence))
      return "The loss scale ends very low, and the log does not show whether steps are still "
             "applied.";
    return "";
  }

  [[nodiscard]] std::string doubt_about_losses() const {
    const std::uint64_t losses = run_.finite_losses.count;
    const bool counters_vouch = run_.trained && run_.tally.has_counter() &&
                                run_.tally.steps() >= std::max(run_.tally.skipped() + enough_skips,
                                                               run_.last_window.steps + 1);
    if (3 * run_.steps_back > 2 * run_.records.count)
      return "The lines go from the last step to the first. Put them in the order of the run.";
    // A rise from the very start leaves no usual level to compare with.
    const bool took_off = losses > 1 && losses < last_losses && run_.first_loss > 1e-3 &&
                          std::min(run_.last_loss, run_.loss_before_last) > 10 * run_.first_loss;
    if (run_.rising || took_off)
      return "The log ends in a sharp rise, before it shows whether that is a spike or divergence.";
    if (run_.other_rise)
      return fmt::format(
          "The log has several losses, and the one at {} ends far above its usual level.",
          describe(*run_.other_rise));
    if (run_.losses_at_last_trouble && losses > 0 &&
        losses < *run_.losses_at_last_trouble + fewest_losses)
      return "The run was in trouble, and the log shows too little of what came after it.";
    if ((losses < fewest_losses && !counters_vouch) ||
        (losses > 1 && losses == run_.losses_at_last_restart + 1)) {
      return losses + run_.tally.skipped() == 0
                 ? "No losses or skipped steps were found in this text."
                 : "The log shows too little to tell whether training works.";
    }
    if (run_.must_fall && !run_.recent.loss_has_fallen())
      return "The loss jumps, from 0 or where the step count starts again, and does not fall. That "
             "may be a new start, or divergence.";
    if (is_suspect(run_.recent.zeros.share()))
      return "Several of the last losses are exactly 0, which is how some trainers log a NaN.";
    if (run_.recent.loss_has_doubled() && !run_.has_negative_loss && run_.first_loss > 1e-3)
      return "The loss ends at more than twice its lowest level. Some losses do that, such as a "
             "GAN's; otherwise it is diverging.";
    if (run_.recent.loss_blew_up_for_good() && !run_.has_negative_loss)
      return "The loss blew up, and ends no lower than it began. The learning rate may be too "
             "high.";
    if (run_.missing_losses.is_unusual(3))
      return fmt::format("The last {} rows have no loss, and some tools write NaN that way.",
                         run_.missing_losses.count());
    if (run_.missing_norms.is_unusual(3))
      return fmt::format(
          "The last {} rows have no gradient norm, and some tools write NaN that way.",
          run_.missing_norms.count());
    return doubt_about_learning();
  }

  [[nodiscard]] std::string doubt_about_learning() const {
    // In reinforcement learning, a loss that is small or has either sign is often exactly 0.
    const bool zero_is_natural =
        run_.last_loss == 0 &&
        (run_.has_negative_loss || std::abs(run_.last_nonzero_loss) < 0.05) &&
        (run_.last_nonzero_loss != 0 || run_.has_fresh_norm);
    const bool is_frozen = run_.equal_losses.is_unusual(
        run_.last_loss == 0 && !run_.has_fresh_norm ? 1 : enough_skips - 1);
    if (is_frozen && !zero_is_natural) {
      return fmt::format(
          "The last {} losses are all {:.6g}, so the log does not show that anything is learned.",
          run_.equal_losses.count() + 1, run_.last_loss);
    }
    if (const std::optional<double> loss = run_.evaluations.frozen_loss()) {
      return fmt::format(
          "The last evaluation losses are all {:.6g}, as they are when the weights no longer "
          "change.",
          *loss);
    }
    if (run_.equal_norms.is_unusual(enough_skips) && run_.final_zero_norms == 0 &&
        !run_.recent.loss_falls(run_.equal_norms.count()))
      return "The last gradient norms are all the same, as they are when DeepSpeed skips every "
             "step.";
    if (!run_.recent.loss_falls(all_losses) && !zero_is_natural) {
      if (run_.zero_rates.count() >= run_.finite_losses.count && run_.zero_rates.count() > 0)
        return "The learning rate never leaves 0, as when every step is skipped.";
      if (std::abs(run_.last_loss) > 1e12 || run_.recent.loss_stays_large())
        return "The loss is large, and does not fall.";
    }
    const bool may_be_rounded =
        run_.recent.loss_falls(last_losses) || std::abs(run_.last_loss) < 1e-3;
    if (run_.final_zero_norms > 1 && !zero_is_natural && !may_be_rounded)
      return fmt::format(
          "The last {} gradient norms are 0, so the log does not show that anything is learned.",
          run_.final_zero_norms);
    return "";
  }

  Explanation& out_;
  const Run& run_;
};

}  // namespace

std::string_view to_string(Verdict verdict) {
  constexpr std::array names{"nonfinite_loss", "stuck_at_floor", "nonfinite_gradients", "diverging",
                             "stalling",       "healthy",        "inconclusive"};
  return names.at(static_cast<std::size_t>(verdict));
}

Explanation diagnose(Run run, std::vector<Finding> findings) {
  Explanation explanation;
  explanation.run = std::move(run);
  explanation.findings = std::move(findings);
  Diagnosis(explanation).write();
  return explanation;
}

}  // namespace scalekeeper::analysis
