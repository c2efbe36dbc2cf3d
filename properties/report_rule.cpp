// The rule `reports_tell_the_truth`: reports and their words, against what really happened.
#include <algorithm>
#include <string>

#include "properties/judge.hpp"

namespace scalekeeper::properties {
namespace {

bool has(const std::string& text, std::string_view part) {
  return text.find(part) != std::string::npos;
}

bool is_of_skip(const Report& report) {
  return report.kind == Report::Kind::skip || report.kind == Report::Kind::failure;
}

void judge_skip(Judge& judge, const Check& check, const Report& report,
                const std::string& message) {
  const bool counted = check.batch.route != Route::flag;
  const auto says = [&](std::string_view words, bool truth) {
    judge.expect(has(message, words) == truth, "\"{}\" is {} in: {}", words,
                 truth ? "missing" : "untrue", message);
  };
  says("the loss is NaN", check.batch.loss == LossStatus::nan);
  says("the loss is Inf", check.batch.loss == LossStatus::inf);
  says("the loss is finite", check.batch.loss == LossStatus::finite);
  says("vanished", !overflows(check));
  says(" +Inf", counted && check.gradient == INFINITY);
  says(" -Inf", counted && check.gradient == -INFINITY);
  says("training failed", check.stopped);
  const bool counts_nan =
      has(message, "have ") && has(message.substr(message.find("have ")), " NaN");
  judge.expect(counts_nan == (counted && std::isnan(check.gradient)) && report.cause == check.cause,
               "the NaN count or the cause is wrong in: {}", message);
}

void judge_step(Judge& judge, const Step& step, const std::vector<Report>& reports,
                const Promises& promises) {
  const std::string change = fmt::format(
      "Scale {} from {} to {}.", step.scale_after < step.scale_before ? "lowered" : "raised",
      step.scale_before, step.scale_after);
  const bool changed = step.scale_after != step.scale_before;
  int changes_told = 0;
  for (const Report& report : reports) {
    const std::string message = report.message();
    const bool tells_change = has(message, "lowered") || has(message, "raised");
    changes_told += tells_change ? 1 : 0;
    // An overflow that a lower scale may cure, in a step that ends without one, met hysteresis.
    const bool held = is_of_skip(report) && report.reason == Reason::overflow && !changed &&
                      step.state_after != State::failed;
    judge.expect((!tells_change || (changed && has(message, change))) &&
                     has(message, "held") == held && !has(message, "\n") &&
                     (promises.scaling != Scaling::none ||
                      (!has(message, "cale") && !has(message, "fp16"))) &&
                     !has(message, "zero_grad"),
                 "the scale went from {} to {}, but it said: {}", step.scale_before,
                 step.scale_after, message);
    const auto check = std::ranges::find(step.checks, report.optimizer,
                                         [](const Check& each) { return each.batch.optimizer; });
    if (is_of_skip(report) && check != step.checks.end())
      judge_skip(judge, *check, report, message);
  }
  judge.expect(changes_told == (changed ? 1 : 0),
               "the scale went from {} to {}, and {} reports told of a change", step.scale_before,
               step.scale_after, changes_told);

  bool failed = step.state_before == State::failed;
  for (const Check& check : step.checks) {
    const auto count = std::ranges::count_if(reports, [&](const Report& report) {
      return is_of_skip(report) && report.optimizer == check.batch.optimizer;
    });
    const int due = check.applied || failed ? 0 : 1;
    judge.expect(count == due, "optimizer {} had {} skip reports in place of {}",
                 check.batch.optimizer, count, due);
    failed = failed || check.stopped;
  }
}

}  // namespace

Verdict reports_tell_the_truth(const Trial& trial) {
  Judge judge;
  return judge.each_step(trial.history, [&](const Step& step) {
    if (step.reports) judge_step(judge, step, *step.reports, trial.history.promises);
  });
}

}  // namespace scalekeeper::properties
