#include "analysis/log/findings.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "analysis/log/explain.hpp"
#include "analysis/log/quotes.hpp"

namespace scalekeeper::analysis {
namespace {

std::string counted(std::uint64_t count, std::string_view one, std::string_view many) {
  return fmt::format("{} {}", count, count == 1 ? one : many);
}

std::string where(const Span& span) {
  if (span.first.line == span.last.line && span.first.step == span.last.step)
    return "at " + describe(span.first);
  return fmt::format("from {} to {}", describe(span.first), describe(span.last));
}

std::string story(const Burst& burst) {
  const std::uint64_t count = burst.skips.count;
  std::string text = fmt::format(
      "{} {}",
      burst.of_norms ? counted(count, "gradient norm was not finite",
                               "gradient norms in a row were not finite")
                     : counted(count, "step was skipped", "steps in a row were skipped"),
      where(burst.skips));
  if (burst.scale_before && burst.scale_after && *burst.scale_after < *burst.scale_before) {
    text += fmt::format(", while the scale fell from {} to {}", *burst.scale_before,
                        *burst.scale_after);
  }
  return text;
}

void tell_earlier_trouble(const Run& run, std::vector<Finding>& findings) {
  const char* const launch_ended = ", and that launch ended there.";
  if (const Burst& first = run.first_burst; first.skips.count > 1) {
    findings.push_back(
        {"startup", first.skips.first,
         story(first) + (first.ended_a_launch ? launch_ended
                                              : ". At the start that is normal: the scaler is "
                                                "looking for a scale that fits.")});
  }
  if (const Burst& longest = run.longest_burst; longest.skips.count > normal_burst)
    findings.push_back(
        {"burst", longest.skips.first,
         story(longest) +
             (longest.ended_a_launch ? launch_ended : ", and then training went on.")});
  if (run.bad_losses.count > run.final_bad_losses.count) {
    findings.push_back({"isolated_nonfinite_loss", run.bad_losses.first,
                        fmt::format("{} not finite and recovered, first at {}.",
                                    counted(run.bad_losses.count - run.final_bad_losses.count,
                                            "loss was", "losses were"),
                                    describe(run.bad_losses.first))});
  }
  if (const Span& bad = run.fatal_bad_losses; bad.count > 0) {
    findings.push_back(
        {"earlier_launch", bad.first,
         fmt::format("An earlier launch ended in {} not finite, {}.",
                     counted(bad.count, "loss that was", "losses that were"), where(bad))});
  }
  for (const auto& [figures, start, end] : run.rises) {
    findings.push_back(
        {end ? "spike" : "diverging", start,
         fmt::format("From {} the {} rose far above its usual level ({:.4g} against {:.4g}){}.",
                     describe(start), figures.in_loss ? "loss" : "gradient norm", figures.now,
                     figures.usual, end ? ", until " + describe(*end) : " and did not come back")});
  }
  if (run.earlier_abort) {
    findings.push_back(
        {"abort", run.earlier_abort->at,
         fmt::format("An earlier run aborted at {} ({}).", describe(run.earlier_abort->at),
                     to_string(run.earlier_abort->cause))});
  }
  if (run.restarts.count > 0) {
    findings.push_back({"restart", run.restarts.last,
                        fmt::format("The run starts again at {}.", describe(run.restarts.last))});
  }
}

void tell_the_end(const Run& run, std::vector<Finding>& findings) {
  if (const Span& bad = run.final_bad_losses; bad.count > 0) {
    findings.push_back(
        {"nonfinite_loss", bad.first,
         run.zero_meant_nan
             ? fmt::format("The last {} exactly 0, {}. That is how the Hugging Face Trainer logs a "
                           "loss that is not finite.",
                           counted(bad.count, "loss is", "losses are"), where(bad))
             : fmt::format("The last {} not finite, {}.",
                           counted(bad.count, "loss is", "losses are"), where(bad))});
  }
  if (const Burst& burst = run.final_burst; burst.skips.count > normal_burst) {
    std::string text = story(burst) + ".";
    if (burst.incurable.count > 0 && run.dynamic == true && run.scale)
      text += fmt::format(" From {} no lower scale could help.", describe(burst.incurable.first));
    if (burst.of_norms && !run.tally.is_guarded() && !run.own)
      text += " The log shows nothing that skipped those steps, so they were applied.";
    findings.push_back({"final_burst", burst.skips.first, std::move(text)});
  }
  if (run.scale_shown_as_zero && run.highest_scale > 0) {
    findings.push_back({"scale_collapsed", run.records.last,
                        fmt::format("The scale has fallen from {} until the log rounds it to 0.",
                                    run.highest_scale)});
  }
  if (const std::optional<Quote>& quote = run.evaluations.not_finite()) {
    findings.push_back({"evaluation", quote->at,
                        fmt::format("The last evaluation is not finite, at line {}: {}",
                                    quote->at.line, excerpt(quote->text))});
  }
  if (jumps_and_rises(run)) {
    findings.push_back({"diverging", run.finite_losses.last,
                        fmt::format("The loss jumped and kept rising, to {:.4g} at {}.",
                                    run.last_loss, describe(run.finite_losses.last))});
  }
  if (const std::optional<Position>& at = run.warnings.diverging)
    findings.push_back(
        {"warning", *at,
         fmt::format("The scaler's diverging warning still stands at {}.", describe(*at))});
  if (run.abort)
    findings.push_back({"abort", run.abort->at,
                        fmt::format("The trainer aborted at {}.", describe(run.abort->at))});
}

}  // namespace

std::string describe(const Position& at) {
  return at.step ? fmt::format("step {} (line {})", *at.step, at.line)
                 : fmt::format("line {}", at.line);
}

bool jumps_and_rises(const Run& run) { return run.must_fall && run.recent.loss_has_doubled(); }

void tell_trouble(const Run& run, std::vector<Finding>& findings) {
  findings.insert(findings.end(), run.notes.begin(), run.notes.end());
  tell_earlier_trouble(run, findings);
  if (run.unstepped.count > 0) {
    findings.push_back(
        {"unstepped", run.unstepped.first,
         fmt::format("{} finite gradients, but the optimizer did not run, {}.",
                     counted(run.unstepped.count, "step had", "steps had"), where(run.unstepped))});
  }
  tell_the_end(run, findings);
}

void tell_why_normal(const Run& run, std::vector<Finding>& findings) {
  const std::uint64_t skipped = run.tally.skipped();
  if (run.final_bad_norms > 1 || (run.recent.norms.share().exceeds(10) && !run.one_step_norms)) {
    findings.push_back({"mean_norm",
                        {},
                        "The gradient norm seems to be a mean over several steps, which one "
                        "skipped step makes NaN. "
                        "The loss falls meanwhile, so the other steps are applied."});
  } else if (skipped > run.first_burst.skips.count) {
    findings.push_back({"occasional_skips",
                        {},
                        fmt::format("{} after the start. {}",
                                    counted(skipped - run.first_burst.skips.count,
                                            "step was skipped", "steps were skipped"),
                                    run.dynamic == false
                                        ? "A few bad batches do no harm."
                                        : "A dynamic scaler keeps raising its scale until a step "
                                          "overflows, so healthy runs skip up to 2% of theirs.")});
  }
  findings.push_back(
      {"loss",
       {},
       run.finite_losses.count > 1
           ? fmt::format("The loss goes from {:.4g} to {:.4g}, {}.", run.first_loss, run.last_loss,
                         where(run.finite_losses))
           : fmt::format("The log shows no training loss, but its counters show {} steps.",
                         run.tally.steps())});
}

}  // namespace scalekeeper::analysis
