#include "scalekeeper/properties/rules.hpp"

#include <algorithm>
#include <array>
#include <map>

#include "properties/judge.hpp"

namespace scalekeeper::properties {
namespace {

// From spec/rules.md.
constexpr int excuse_steps = 100;
constexpr int settle_steps = 20;
constexpr int max_repairs = 256;

bool all_applied(const Step& step) {
  return std::ranges::all_of(step.checks,
                             [](const Check& check) { return check.applied.has_value(); });
}

bool stopped(const Step& step) { return std::ranges::any_of(step.checks, &Check::stopped); }

Verdict applied_is_finite(const Trial& trial) {
  Judge judge;
  return judge.each_check(trial.history, [&](const Step& step, const Check& check) {
    judge.expect(!check.applied || (!overflows(check) && std::isfinite(*check.applied)),
                 "the optimizer stepped with a gradient of {}, at a scale of {}",
                 check.applied.value_or(0), step.scale_before);
  });
}

Verdict skip_changes_nothing(const Trial& trial) {
  Judge judge;
  return judge.each_check(trial.history, [&](const Step& /*step*/, const Check& check) {
    const bool told_rightly =
        check.stopped || check.said_skipped.value_or(skipped(check)) == skipped(check);
    // Stepping with zeros in place of an overflow is a skip too, but momentum and decay go on.
    const bool zeroed = overflows(check) && check.applied == 0;
    if (check.applied && !zeroed && told_rightly) return;
    judge.expect(told_rightly && !check.changed, "{}",
                 !told_rightly
                     ? (check.applied ? "an applied step was said to be skipped"
                                      : "a skipped step was said to be applied")
                     : "the step was skipped, but a weight or the optimizer's state changed");
  });
}

Verdict scale_in_bounds(const Trial& trial) {
  const Promises& promises = trial.history.promises;
  const double low = promises.min_scale.value_or(0x1p-126);
  const double high = promises.max_scale.value_or(0x1p126);
  const auto allowed = [&](double scale) {
    int exponent = 0;
    return scale >= std::max(low, 0x1p-126) && scale <= std::min(high, 0x1p126) &&
           (!promises.power_of_two || std::frexp(scale, &exponent) == 0.5);
  };
  Judge judge;
  return judge.each_step(trial.history, [&](const Step& step) {
    const double scale = allowed(step.scale_before) ? step.scale_after : step.scale_before;
    judge.expect(allowed(scale), "the scale is {}, where {} from {:.3g} to {:.3g} is due", scale,
                 promises.power_of_two ? "a power of two" : "one", low, high);
  });
}

Verdict same_scale_both_ways(const Trial& trial) {
  Judge judge;
  return judge.each_check(trial.history, [&](const Step& step, const Check& check) {
    // Gradients that are not finite, or that fp32 holds only roughly, are other rules' business.
    if (!check.applied || !std::isfinite(*check.applied) || check.gradient == 0 || overflows(check))
      return;
    const double due = check.gradient * check.clip;
    if (std::min(std::abs(due), check.clip / step.scale_before) < FLT_MIN) return;
    judge.expect(std::abs((*check.applied / due) - 1) < 1e-5,
                 "the optimizer got a gradient of {:.6g} in place of {:.6g}, as the scale went "
                 "from {} to {}",
                 *check.applied, due, step.scale_before, step.scale_after);
  });
}

Verdict overflow_never_raises(const Trial& trial) {
  Judge judge;
  return judge.each_check(trial.history, [&](const Step& step, const Check& check) {
    if (!overflows(check) || check.applied) return;
    judge.expect(!(step.scale_after > step.scale_before),
                 "an overflow raised the scale from {} to {}", step.scale_before, step.scale_after);
  });
}

Verdict only_a_skip_lowers(const Trial& trial) {
  Judge judge;
  return judge.each_step(trial.history, [&](const Step& step) {
    if (!all_applied(step) || std::ranges::any_of(step.checks, overflows)) return;
    judge.expect(!(step.scale_after < step.scale_before),
                 "an applied step lowered the scale from {} to {}", step.scale_before,
                 step.scale_after);
  });
}

Verdict bad_loss_keeps_scale(const Trial& trial) {
  if (trial.history.promises.loss_is_local) return {};
  bool warm = false;
  int excuse = 0;
  Judge judge;
  return judge.each_step(trial.history, [&](const Step& step) {
    if (step.aside == Aside::reset) {
      warm = false;
      excuse = 0;
    }
    bool blameless = warm && !all_applied(step);
    for (const Check& check : step.checks) {
      if (check.applied && bad_loss(check)) excuse = excuse_steps + 1;
      if (!check.applied)
        blameless = blameless && bad_loss(check) && overflows(check) && excuse == 0;
    }
    if (all_applied(step)) {
      warm = true;
      excuse = std::max(excuse - 1, 0);
    }
    if (!blameless) return;
    const bool restarted =
        step.state_before == State::stable && step.state_after == State::searching;
    judge.expect(step.scale_after == step.scale_before && !restarted,
                 "the loss was not finite, yet the scale went from {} to {}{}", step.scale_before,
                 step.scale_after, restarted ? " and the search began again" : "");
  });
}

Verdict no_endless_skipping(const Trial& trial) {
  const std::int64_t limit = trial.history.promises.skip_limit;
  std::map<std::uint32_t, std::int64_t> runs;
  Judge judge;
  return judge.each_step(trial.history, [&](const Step& step) {
    if (step.aside == Aside::reset || step.aside == Aside::set_scale || step.repaired) runs.clear();
    for (const Check& check : step.checks) {
      std::int64_t& run = runs[check.batch.optimizer];
      run = skipped(check) ? run + 1 : 0;
      if (run == 0) continue;
      judge.expect(run <= limit,
                   "{} steps in a row were skipped with no error, and the scale is {}", run,
                   step.scale_after);
    }
  });
}

Verdict no_false_failure(const Trial& trial) {
  const Promises& promises = trial.history.promises;
  std::map<std::uint32_t, std::int64_t> bad_batches;
  bool failed = false;
  Judge judge;
  return judge.each_step(trial.history, [&](const Step& step) {
    if (step.aside == Aside::reset) {
      bad_batches.clear();
      failed = false;
    }
    if (step.repaired) bad_batches.clear();
    for (const Check& check : step.checks) {
      std::int64_t& run = bad_batches[check.batch.optimizer];
      // Another scaler may fairly stop at a bad loss itself.
      run = check.applied ? 0 : run + (overflows(check) || bad_loss(check) ? 1 : 0);
      if (failed || (run == 0 && !check.stopped)) continue;
      failed = check.stopped;
      const std::int64_t patience =
          promises.patience.value_or(step.scale_before <= promises.min_scale.value_or(1) ? 1 : 2);
      judge.expect(!failed || run >= patience,
                   "it stopped after {} bad batches in a row, with a patience of {}", run,
                   patience);
    }
  });
}

// Whether some scale within bounds serves this batch, with room enough that a search finds it.
bool has_usable_scale(const Batch& batch, const Promises& promises) {
  if (batch.loss > LossStatus::finite || batch.gradient != Gradient::sound) return false;
  return std::isfinite(batch.gradient_at(promises.min_scale.value_or(1)));
}

// Judges each run of one healthy batch that follows an applied step, or starts the training.
Verdict finds_a_scale(const Trial& trial) {
  const History& history = trial.history;
  std::int64_t searched = -1;  // Steps so far of such a run. -1: there is none to judge.
  int calm = 0;
  std::map<std::uint32_t, bool> skipping;
  bool failed = false;
  Judge judge;
  return judge.each_step(history, [&](const Step& step) {
    if (step.aside == Aside::reset) {
      skipping.clear();
      failed = false;
    }
    const Batch& batch = step.checks.front().batch;
    const Step* previous = judge.index() > 0 ? &history.steps[judge.index() - 1] : nullptr;
    if (previous == nullptr || step.aside == Aside::reset || step.aside == Aside::set_scale ||
        step.repaired || step.checks.size() > 1 || previous->checks.size() > 1 ||
        previous->checks.front().batch != batch) {
      const bool fair = step.checks.size() == 1 && !failed && !skipping[batch.optimizer] &&
                        has_usable_scale(batch, history.promises);
      searched = fair ? 0 : -1;
      calm = 0;
    }
    for (const Check& check : step.checks) skipping[check.batch.optimizer] = !check.applied;
    failed = failed || stopped(step);
    if (searched < 0) return;

    // A scaler that shows no state has found a scale when it has applied enough steps in a row.
    calm = all_applied(step) ? calm + 1 : 0;
    const bool found =
        step.state_after ? calm > 0 && step.state_after == State::stable : calm >= settle_steps;
    if (!found && !failed && ++searched < history.promises.search_limit) return;
    judge.expect(found, "a usable scale exists, but it {} at a scale of {}",
                 failed ? "stopped" : fmt::format("had not settled after {} steps", searched),
                 step.scale_after);
    searched = -1;
  });
}

Verdict failed_is_final(const Trial& trial) {
  bool failed = false;
  Judge judge;
  return judge.each_step(trial.history, [&](const Step& step) {
    if (step.aside == Aside::reset) failed = false;
    for (const Check& check : step.checks) {
      if (failed) {
        judge.expect(!check.applied && step.state_after.value_or(State::failed) == State::failed,
                     "it had stopped, and then went on training");
      }
      failed = failed || check.stopped;
    }
  });
}

// The skips after a repair are bounded by `no_endless_skipping`, which starts its count again.
Verdict rescue_ends(const Trial& trial) {
  const std::vector<Step>& steps = trial.history.steps;
  int repairs = 0;
  Judge judge;
  return judge.each_step(trial.history, [&](const Step& step) {
    if (step.aside == Aside::reset) repairs = 0;
    if (step.aside != Aside::repair) return;
    const bool due = step.state_before != State::failed && repairs < max_repairs;
    repairs += step.repaired ? 1 : 0;
    judge.expect(step.repaired == due, "after {} repairs, one was {}", repairs,
                 due ? "refused" : "accepted");
    if (judge.index() == 0) return;
    const double earlier = steps[judge.index() - 1].scale_after;
    judge.expect(step.scale_before >= earlier, "a repair lowered the scale from {} to {}", earlier,
                 step.scale_before);
  });
}

bool same_action(const Check& a, const Check& b) {
  return a.stopped == b.stopped && a.applied.has_value() == b.applied.has_value();
}

bool same_words(const Step& a, const Step& b) {
  return a.reports == b.reports &&
         std::ranges::equal(a.checks, b.checks, {}, &Check::cause, &Check::cause);
}

Verdict same_decisions(const History& history, std::span<const History> others,
                       const char* other_name, bool words_may_differ) {
  Judge judge;
  return judge.each_step(history, [&](const Step& step) {
    for (const History& each : others) {
      // Two runs differ in length only after they have differed in a step.
      const Step& other = each.steps.at(judge.index());
      const bool same_scale = step.scale_after == other.scale_after ||
                              (std::isnan(step.scale_after) && std::isnan(other.scale_after));
      const bool same_rest = std::ranges::equal(step.checks, other.checks, same_action) &&
                             step.state_after == other.state_after &&
                             (words_may_differ || same_words(step, other));
      judge.expect(same_scale && same_rest, "the scale is {}, against {} {}{}", step.scale_after,
                   other.scale_after, other_name,
                   same_rest ? "" : ", which decided or reported otherwise");
    }
  });
}

Verdict resume_is_exact(const Trial& trial) {
  if (!trial.uninterrupted) return {};
  return same_decisions(trial.history, {&*trial.uninterrupted, 1},
                        "in the run that was never restored", /*words_may_differ=*/false);
}

Verdict ranks_agree(const Trial& trial) {
  return same_decisions(trial.history, trial.other_ranks, "on another rank",
                        trial.history.promises.loss_is_local);
}

constexpr std::array all_rules{
    Rule{"applied_is_finite", applied_is_finite},
    Rule{"skip_changes_nothing", skip_changes_nothing},
    Rule{"scale_in_bounds", scale_in_bounds},
    Rule{"same_scale_both_ways", same_scale_both_ways},
    Rule{"overflow_never_raises", overflow_never_raises},
    Rule{"bad_loss_keeps_scale", bad_loss_keeps_scale},
    Rule{"no_endless_skipping", no_endless_skipping},
    Rule{"no_false_failure", no_false_failure},
    Rule{"finds_a_scale", finds_a_scale},
    Rule{"failed_is_final", failed_is_final},
    Rule{"reports_tell_the_truth", reports_tell_the_truth},
    Rule{"resume_is_exact", resume_is_exact},
    Rule{"ranks_agree", ranks_agree},
    Rule{"only_a_skip_lowers", only_a_skip_lowers},
    Rule{"rescue_ends", rescue_ends},
};

}  // namespace

std::span<const Rule> rules() { return all_rules; }

std::string first_violation(const Trial& trial) {
  for (const Rule& rule : rules()) {
    if (const auto violation = rule.judge(trial).violation) {
      return fmt::format("{}: step {}: {}", rule.name, violation->step, violation->what);
    }
  }
  return "";
}

}  // namespace scalekeeper::properties
