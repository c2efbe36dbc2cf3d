// From what a run went through to a verdict, its evidence, and advice in the live scaler's words.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <tuple>
#include <utility>

#include "analysis/log/explain.hpp"

namespace scalekeeper::analysis {
namespace {

// In 183 healthy public runs, no burst after the start was longer.
constexpr std::uint64_t normal_burst = 3;
constexpr std::uint64_t fewest_losses = 4;

constexpr std::string_view what_to_log =
    "Log the loss, the gradient norm, the loss scale and each skipped step, and include the end of "
    "the run. DeepSpeed prints skips only at log level INFO, and PyTorch's GradScaler never does.";

std::string counted(std::uint64_t count, std::string_view one, std::string_view many) {
  return fmt::format("{} {}", count, count == 1 ? one : many);
}

std::string where(const Span& span) {
  if (span.first.line == span.last.line) return "at " + describe(span.first);
  return fmt::format("from {} to {}", describe(span.first), describe(span.last));
}

std::string story(const Burst& burst) {
  std::string text = fmt::format(
      "{} {}", counted(burst.skips.count, "step was skipped", "steps in a row were skipped"),
      where(burst.skips));
  if (burst.scale_before && burst.scale_after && *burst.scale_after < *burst.scale_before) {
    text += fmt::format(", while the scale fell from {} to {}", *burst.scale_before,
                        *burst.scale_after);
  }
  return text;
}

class Diagnosis {
 public:
  explicit Diagnosis(Explanation& out) : out_(out), run_(out.run) {}

  void write() {
    tell_earlier_trouble();
    tell_the_end();
    judge();
    if (out_.verdict == Verdict::healthy) tell_why_normal();
    const auto last_if_general = [](const Finding& each) {
      return std::tuple(each.at.line - 1, each.kind);
    };
    std::ranges::sort(out_.findings, {}, last_if_general);
  }

 private:
  void find(const char* kind, const Position& at, std::string text) {
    out_.findings.push_back({kind, at, std::move(text)});
  }

  void conclude(Verdict verdict, std::string summary, std::string advice) {
    out_.verdict = verdict;
    out_.summary = std::move(summary);
    out_.advice = std::move(advice);
    if (verdict < Verdict::diverging) out_.would_stop = run_.would_stop;
  }

  void doubt(std::string why) {
    conclude(Verdict::inconclusive, std::move(why), std::string(what_to_log));
  }

  void tell_earlier_trouble() {
    if (const Burst& first = run_.first_burst; first.skips.count > 1) {
      find("startup", first.skips.first,
           story(first) +
               ". At the start that is normal: the scaler is looking for a scale that fits.");
    }
    if (const Burst& longest = run_.longest_burst; longest.skips.count > normal_burst) {
      find("burst", longest.skips.first, story(longest) + ", and then training went on.");
    }
    if (const std::uint64_t earlier =
            run_.bad_losses.count - std::min(run_.bad_losses.count, run_.final_bad_losses.count);
        earlier > 0) {
      find("isolated_nonfinite_loss", run_.bad_losses.first,
           fmt::format("{} not finite and recovered, first at {}.",
                       counted(earlier, "loss was", "losses were"),
                       describe(run_.bad_losses.first)));
    }
    for (const auto& [figures, start, end] : run_.rises) {
      find(
          end ? "spike" : "diverging", start,
          fmt::format("From {} the {} rose far above its usual level ({:.4g} against {:.4g}){}.",
                      describe(start), figures.in_loss ? "loss" : "gradient norm", figures.now,
                      figures.usual, end ? ", until " + describe(*end) : " and did not come back"));
    }
    if (run_.earlier_abort) {
      find("abort", run_.earlier_abort->at,
           fmt::format("An earlier run aborted at {} ({}).", describe(run_.earlier_abort->at),
                       to_string(run_.earlier_abort->cause)));
    }
    if (run_.restarts.count > 0)
      find("restart", run_.restarts.last,
           fmt::format("The run starts again at {}.", describe(run_.restarts.last)));
  }

  void tell_the_end() {
    if (const Span& bad = run_.final_bad_losses; bad.count > 0) {
      find("nonfinite_loss", bad.first,
           fmt::format(
               "The last {} not finite, {}.{}", counted(bad.count, "loss is", "losses are"),
               where(bad),
               run_.zero_meant_nan ? " The Hugging Face Trainer logs such a loss as 0." : ""));
    }
    if (const Burst& burst = run_.final_burst; burst.skips.count > normal_burst) {
      const bool at_floor = burst.incurable.count > 0 && has_dynamic_scale() && run_.scale;
      find("final_burst", burst.skips.first,
           story(burst) + (at_floor ? fmt::format(". From {} no lower scale could help.",
                                                  describe(burst.incurable.first))
                                    : "."));
    }
    if (run_.abort)
      find("abort", run_.abort->at,
           fmt::format("The trainer aborted at {}.", describe(run_.abort->at)));
  }

  // The other frameworks all call their floor min_loss_scale.
  [[nodiscard]] Vocabulary vocabulary() const {
    return run_.own ? Vocabulary::native : Vocabulary::deepspeed;
  }

  [[nodiscard]] bool has_dynamic_scale() const { return run_.dynamic.value_or(false); }

  void judge() {
    const Cause aborted = run_.abort ? run_.abort->cause : Cause::none;
    const bool out_of_patience = run_.final_burst.incurable.count >= patience;
    if (run_.final_bad_losses.count >= 2 || aborted == Cause::nonfinite_loss) {
      conclude(Verdict::nonfinite_loss, "The loss itself is not finite, so no loss scale can help.",
               advice(Cause::nonfinite_loss));
    } else if (aborted == Cause::stuck_at_floor || (out_of_patience && has_dynamic_scale())) {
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
    } else if (aborted != Cause::none || out_of_patience) {
      conclude(
          Verdict::nonfinite_gradients,
          "The gradients are not finite step after step, and no dynamic loss scale is shown that "
          "could explain it.",
          advice(aborted == Cause::none ? Cause::nonfinite_gradients : aborted, vocabulary()));
    } else if (diverging()) {
      conclude(
          Verdict::diverging,
          "Training is diverging. Any overflows and falling scale are a symptom, not the cause.",
          advice(Warning::diverging));
    } else {
      judge_health();
    }
  }

  [[nodiscard]] bool diverging() const { return !run_.rises.empty() && !run_.rises.back().end; }

  void judge_health() {
    const Burst& burst = run_.final_burst;
    const Window& window = run_.last_window;
    const bool counters_vouch =
        run_.trained && run_.tally.has_counter() &&
        run_.tally.steps() >= std::max(run_.tally.skipped() + patience, window.steps + 1);
    if (run_.final_bad_losses.count > 0) {
      doubt(
          "The log ends in one loss that is not finite. That may be one bad batch, or the start of "
          "a failure.");
    } else if (burst.skips.count > normal_burst || burst.incurable.count > 1) {
      doubt(run_.trained
                ? "The log ends in a burst of skips, before it shows whether training recovers."
                : "The log ends while the scaler is still looking for a scale. So far that is "
                  "normal.");
    } else if (window.steps >= patience && 2 * window.skipped > window.steps &&
               run_.tally.steps() > window.steps) {
      doubt(
          fmt::format("{} of the last {} steps were skipped, and the log ends before it shows why.",
                      window.skipped, window.steps));
    } else if (run_.rising) {
      doubt("The log ends in a sharp rise, before it shows whether that is a spike or divergence.");
    } else if (run_.losses_at_last_trouble && run_.finite_losses.count > 0 &&
               run_.finite_losses.count < *run_.losses_at_last_trouble + fewest_losses) {
      doubt("A run ended badly, and the log shows too little of the one after it.");
    } else if (run_.finite_losses.count < fewest_losses && !counters_vouch) {
      doubt(run_.finite_losses.count + run_.tally.skipped() == 0
                ? "No losses or skipped steps were found in this text."
                : "The log shows too little to tell whether training works.");
    } else if (run_.equal_losses >= patience && (run_.last_loss != 0 || run_.first_loss == 0)) {
      doubt(fmt::format(
          "The last {} losses are all {:.6g}, so the log does not show that anything is learned.",
          run_.equal_losses, run_.last_loss));
    } else {
      conclude(Verdict::healthy,
               run_.tally.skipped() > 0
                   ? "This is normal. Steps are skipped now and then, and training goes on."
                   : "Training goes on, and the log shows no skipped step.",
               "");
    }
  }

  void tell_why_normal() {
    const std::uint64_t later =
        run_.tally.skipped() - std::min(run_.tally.skipped(), run_.first_burst.skips.count);
    const std::uint64_t steps = run_.tally.steps();
    if (steps >= 64 && later * 10 > steps) {
      find("stalling", {},
           fmt::format("{} of {} steps were skipped after the start, which is many. {}", later,
                       steps, advice(Warning::stalling)));
    } else if (later > 0) {
      find("occasional_skips", {},
           fmt::format(
               "{} after the start. {}", counted(later, "step was skipped", "steps were skipped"),
               run_.dynamic == false ? "A few bad batches do no harm."
                                     : "A dynamic scaler keeps raising its scale until a step "
                                       "overflows, so healthy runs skip up to 2% of theirs."));
    }
    if (run_.finite_losses.count > 1) {
      find("loss", {},
           fmt::format("The loss goes from {:.4g} to {:.4g}, {}.", run_.first_loss, run_.last_loss,
                       where(run_.finite_losses)));
    } else {
      find("loss", {},
           fmt::format("The log shows no training loss, but its counters show {} steps.", steps));
    }
  }

  Explanation& out_;
  const Run& run_;
};

}  // namespace

std::string_view to_string(Verdict verdict) {
  constexpr std::array names{"nonfinite_loss", "stuck_at_floor", "nonfinite_gradients",
                             "diverging",      "healthy",        "inconclusive"};
  return names.at(static_cast<std::size_t>(verdict));
}

std::string describe(const Position& at) {
  return at.step ? fmt::format("step {} (line {})", *at.step, at.line)
                 : fmt::format("line {}", at.line);
}

Explanation diagnose(Run run, std::vector<Finding> findings) {
  Explanation explanation;
  explanation.run = std::move(run);
  explanation.findings = std::move(findings);
  Diagnosis(explanation).write();
  return explanation;
}

}  // namespace scalekeeper::analysis
