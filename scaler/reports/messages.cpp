// The wording of every report. Without a scale in use, nothing here may mention one.
#include <fmt/format.h>

#include <vector>

#include "scalekeeper/report.hpp"
#include "scaler/reports/skip_tally.hpp"

namespace scalekeeper {
namespace {

using Kind = Report::Kind;

constexpr std::string_view clear_the_gradients =
    "The gradients of a skipped step were still there when the next backward pass began. Clear "
    "them before each backward pass (zero_grad in PyTorch), also after a skip.";

std::string on_rank(const Findings& findings, std::uint32_t rank) {
  return findings.ranks > 1 ? fmt::format(" on rank {}", rank) : "";
}

std::string counts(const Report& report) {
  const Census& census = report.evidence.findings.census;
  std::vector<std::string> parts;
  const auto add = [&](std::uint64_t count, std::string_view what) {
    if (count > 0) parts.push_back(fmt::format("{} {}", count, what));
  };
  add(census.positive_inf, "+Inf");
  add(census.negative_inf, "-Inf");
  add(census.nan, "NaN");
  add(census.overflowing, report.scaling == Scaling::none ? "too large for their destination"
                                                          : "too large once unscaled");
  return fmt::format("{}", fmt::join(parts, ", "));
}

std::string gradients(const Report& report) {
  const Findings& findings = report.evidence.findings;
  if (report.reason == Reason::vanished_gradients) {
    return fmt::format("the gradients vanished after the last drop (the largest is {:.3g})",
                       findings.census.max_abs);
  }
  std::string text = "the gradients are not finite";
  if (const std::string found = counts(report); !found.empty())
    text = "the gradients have " + found;
  if (const Place& first = findings.census.first; first.known()) {
    const std::string_view name = report.evidence.offender.view();
    text += fmt::format(
        " (first in {} at index {}{})",
        name.empty() ? fmt::format("tensor {}", first.tensor) : fmt::format("{:?}", name),
        first.index, on_rank(findings, first.rank));
  }
  if (findings.finite_before_reduction) text += ", though they were finite before the all-reduce";
  return text;
}

std::string bad_loss(const Findings& findings) {
  return fmt::format("the loss is {}{}", findings.loss.status == LossStatus::inf ? "Inf" : "NaN",
                     on_rank(findings, findings.loss.rank));
}

std::string what_was_found(const Report& report) {
  const Findings& findings = report.evidence.findings;
  if (findings.loss.bad()) return fmt::format("{}, and {}", bad_loss(findings), gradients(report));
  return gradients(report) +
         (findings.loss.status == LossStatus::finite ? "; the loss is finite" : "");
}

std::string_view floor_key(Vocabulary vocabulary) {
  return vocabulary == Vocabulary::deepspeed ? "min_loss_scale" : "min_scale";
}

std::string scale_sentence(const Report& report) {
  const double before = report.scale_before;
  switch (report.move) {
    case ScaleMove::fixed:
      return fmt::format(" Scale fixed at {}.", before);
    case ScaleMove::kept:
      return fmt::format(" Scale kept at {}.", before);
    case ScaleMove::held:
      return fmt::format(" Scale held at {} by hysteresis ({} left).", before,
                         report.hysteresis_left);
    case ScaleMove::at_floor:
      return fmt::format(" Scale at its floor ({} is {}).", floor_key(report.vocabulary), before);
    case ScaleMove::lowered:
      return fmt::format(" Scale lowered from {} to {}.", before, report.scale_after);
    case ScaleMove::raised:
      return fmt::format(" Scale raised from {} to {}.", before, report.scale_after);
    case ScaleMove::untold:
      break;
  }
  return "";
}

// The advice for a cause, unless the evidence points somewhere narrower.
std::string what_to_try(const Report& report, Cause cause) {
  const Census& census = report.evidence.findings.census;
  if (report.evidence.findings.never_cleared) return std::string(clear_the_gradients);
  if (report.origin) return report.origin->message() + " " + report.origin->advice();
  if (cause != Cause::nonfinite_loss && census.overflowing > 0 &&
      census.overflowing == census.offenders()) {
    return "The true gradients do not fit their type. Give 16-bit gradients fp32 masters, or "
           "average "
           "the loss instead of summing it.";
  }
  if (cause == Cause::nonfinite_gradients && report.scaling == Scaling::fixed) {
    return "Use a dynamic scale or a lower fixed one. " + advice(cause);
  }
  return advice(cause, report.vocabulary, report.scaling);
}

std::string outlook(const Report& report) {
  const Repeats& repeats = report.repeats;
  if (report.is_repetition || SkipTally::sums_up(repeats.count)) {
    return fmt::format(
        "That makes {} such skips since step {}.{}", repeats.count, repeats.since_step,
        report.is_repetition ? ""
                             : fmt::format(" The next warning comes at {}.", 10 * repeats.count));
  }
  const auto counted = [&](Cause cause) {
    return fmt::format("The run stops after {} such skips in a row, and this is number {}. {}",
                       report.patience, report.strikes, what_to_try(report, cause));
  };
  switch (report.reason) {
    case Reason::vanished_gradients:
      return "The drop went too far; nothing to do unless this repeats.";
    case Reason::nonfinite_loss:
      return counted(Cause::nonfinite_loss);
    case Reason::stuck_at_floor:
      return counted(Cause::stuck_at_floor);
    case Reason::nonfinite_gradients:
      return counted(Cause::nonfinite_gradients);
    case Reason::reduction_overflow:
      return counted(Cause::reduction_overflow);
    default:
      break;
  }
  if (report.evidence.findings.never_cleared) return std::string(clear_the_gradients);
  if (report.evidence.findings.loss.bad()) {
    return "Such a loss can come with good gradients; if the skips go on, check the forward pass.";
  }
  return report.state == State::warmup ? "This is normal while warmup looks for a scale."
                                       : "An occasional overflow is normal.";
}

std::string state_sentence(const Report& report) {
  if (report.scaling != Scaling::dynamic) return "stable: the first step was applied.";
  if (report.state == State::stable) {
    return fmt::format("stable: the scale has settled at {}.", report.scale_before);
  }
  return fmt::format("searching for the best scale, from {}.", report.scale_after);
}

std::string warning_sentence(const Report& report) {
  const Divergence& rise = report.divergence;
  switch (report.warning) {
    case Warning::diverging:
      return fmt::format(
          "since step {} the {} has been far above its usual level ({:.4g} against {:.4g}).",
          rise.since_step, rise.in_loss ? "loss" : "gradient norm", rise.now, rise.usual);
    case Warning::stalling:
      return "the run keeps losing batches to skipped steps.";
    case Warning::scale_below_one:
      return fmt::format("the scale has settled at {}.", report.scale_before);
    case Warning::clipped_while_scaled:
      return "the size of the scaled gradients stays put when the scale moves, so they were "
             "clipped before they were unscaled, and reach the optimizer far too small.";
    case Warning::loss_not_finite:
      break;
  }
  return bad_loss(report.evidence.findings) + ", but the gradients are finite and were applied.";
}

std::string body(const Report& report) {
  switch (report.kind) {
    case Kind::skip:
      return fmt::format("skipped: {}.{} {}", what_was_found(report), scale_sentence(report),
                         outlook(report));
    case Kind::failure:
      return fmt::format("training failed ({}) after {} incurable skip{}: {}.{}{} {}",
                         to_string(report.cause), report.strikes, report.strikes == 1 ? "" : "s",
                         what_was_found(report), scale_sentence(report),
                         report.origin_sought && !report.origin ? " No origin was found." : "",
                         what_to_try(report, report.cause));
    case Kind::scale_change:
      return scale_sentence(report).substr(1);
    case Kind::state_change:
      return state_sentence(report);
    case Kind::warning:
      return fmt::format("{}: {} {}", to_string(report.warning), warning_sentence(report),
                         advice(report.warning));
    case Kind::withdrawal:
      return fmt::format("recovered: the {} warning is withdrawn.", to_string(report.warning));
    case Kind::notice:
      break;
  }
  return report.notice;
}

}  // namespace

std::string advice(Cause cause, Vocabulary vocabulary, Scaling scaling) {
  switch (cause) {
    case Cause::nonfinite_loss:
      if (scaling == Scaling::none) {
        return "The forward pass is at fault. Check the batch, look for a division by zero or a "
               "fully masked row, or resume from an earlier checkpoint with a lower learning rate.";
      }
      return "The forward pass is at fault. Check the batch, look for activations past fp16's "
             "65504 (usual in models pretrained in bf16), or resume from an earlier checkpoint "
             "with a lower learning rate.";
    case Cause::stuck_at_floor:
      return fmt::format(
          "Lower or unset {}, average the loss instead of summing it, or look for a backward pass "
          "that fails at any scale, such as that of sqrt(0).",
          floor_key(vocabulary));
    case Cause::nonfinite_gradients:
      return "Look for a backward pass that fails, such as that of sqrt(0) or log(0), check that "
             "gradients are not reduced in a narrower type, or lower the learning rate.";
    case Cause::reduction_overflow:
      return vocabulary == Vocabulary::deepspeed ? "Set communication_data_type to fp32."
                                                 : "Reduce the gradients in fp32.";
    case Cause::none:
      break;
  }
  return "";
}

std::string advice(Warning warning) {
  switch (warning) {
    case Warning::diverging:
      return "Lower the learning rate, or resume from a checkpoint before the rise.";
    case Warning::stalling:
      return "Look for bad batches, or for a growth interval that is too short.";
    case Warning::scale_below_one:
      return "Training goes on. This is expected of a summed loss; otherwise the gradients may be "
             "exploding.";
    case Warning::clipped_while_scaled:
      return "Unscale first (call unscale_ before clipping, in PyTorch), or leave the clipping to "
             "max_norm.";
    case Warning::loss_not_finite:
      break;
  }
  return "Training goes on. Look for a masked logit or an empty micro-batch.";
}

Severity Report::severity() const {
  if (kind == Kind::failure) return Severity::error;
  if (kind == Kind::scale_change || kind == Kind::state_change) return Severity::info;
  const bool routine =
      kind == Kind::skip && (reason == Reason::vanished_gradients ||
                             (reason == Reason::overflow && !evidence.findings.loss.bad() &&
                              !evidence.findings.never_cleared));
  return routine || is_repetition ? Severity::info : Severity::warning;
}

std::string Report::message() const {
  if (step == 0) return body(*this);
  const bool of_optimizer =
      several_optimizers && kind != Kind::scale_change && kind != Kind::state_change;
  return fmt::format("step {}{}: {}", step,
                     of_optimizer ? fmt::format(", optimizer {}", optimizer) : "", body(*this));
}

}  // namespace scalekeeper
