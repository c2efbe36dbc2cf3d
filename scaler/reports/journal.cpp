#include "scaler/reports/journal.hpp"

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

namespace scalekeeper {
namespace {

ScaleMove change_in(const Record& record) {
  return record.exponent_after < record.exponent_before ? ScaleMove::lowered : ScaleMove::raised;
}

}  // namespace

Setup::Setup(const Config& given, ReportSink given_sink)
    : config(given), sink(given_sink ? std::move(given_sink) : [](const Report&) {}) {
  std::vector<std::string> notices;
  policy = resolve(config, notices);
  for (std::string& notice : notices) notify(0, std::move(notice));
}

void Setup::notify(std::uint64_t step, std::string notice) const {
  Report report;
  report.step = step;
  report.scaling = policy.scaling;
  report.notice = std::move(notice);
  sink(report);
}

void Journal::write(const Setup& setup, const Record& record, const TensorName& offender) {
  if (record.kind == Record::Kind::nothing) return;
  if (record.kind != Record::Kind::check) {
    close_step(setup, record);
    return;
  }
  optimizers = std::max(optimizers, record.optimizer + 1);
  if (record.state_after != State::failed) {
    checks.at(check_count++) = {record, offender};
    return;
  }
  failure = {record, offender};
  close_step(setup, record);
  setup.sink(failure_report(setup));
}

Report Journal::report_of(const Setup& setup, Report::Kind kind, const Record& record) const {
  Report report;
  report.kind = kind;
  report.step = record.step;
  report.optimizer = record.optimizer;
  report.several_optimizers = optimizers > 1;
  report.state = kind == Report::Kind::state_change ? record.state_after : record.state_before;
  report.scaling = setup.policy.scaling;
  report.vocabulary = setup.config.vocabulary;
  report.scale_before = power_of_two(record.exponent_before);
  report.scale_after = power_of_two(record.exponent_after);
  return report;
}

// As if the step left the scale alone.
Report Journal::skip_report(const Setup& setup, const Entry& check) const {
  const Record& record = check.record;
  Report report = report_of(setup, Report::Kind::skip, record);
  report.reason = record.decision.reason;
  report.evidence = {record.findings, check.offender};
  report.strikes = record.strikes;
  report.patience = setup.policy.patience;
  report.hysteresis_left = record.hysteresis_left;
  const Scaling scaling = setup.policy.scaling;
  report.move = scaling == Scaling::none                              ? ScaleMove::untold
                : scaling == Scaling::fixed                           ? ScaleMove::fixed
                : record.exponent_before == setup.policy.min_exponent ? ScaleMove::at_floor
                                                                      : ScaleMove::kept;
  report.origin_sought = setup.find_origin && report.severity() != Severity::info;
  if (report.origin_sought) report.origin = setup.find_origin();
  return report;
}

Report Journal::failure_report(const Setup& setup) const {
  Report report = skip_report(setup, failure);
  report.kind = Report::Kind::failure;
  report.cause = failure.record.decision.cause;
  return report;
}

// `end` is the step's update or its failing check, or a reseed between steps.
void Journal::close_step(const Setup& setup, const Record& end) {
  const bool changed = end.exponent_after != end.exponent_before;
  const Reason mover =
      change_in(end) == ScaleMove::lowered ? Reason::overflow : Reason::vanished_gradients;
  bool change_untold = changed;
  for (const Entry& check : std::span(checks).first(std::exchange(check_count, 0))) {
    if (!check.record.decision.apply()) {
      Report report = skip_report(setup, check);
      report.scale_after = power_of_two(end.exponent_after);
      if (changed) {
        const bool tells = report.reason == mover && std::exchange(change_untold, false);
        report.move = tells ? change_in(end) : ScaleMove::untold;
      } else if (report.reason == Reason::overflow &&
                 end.hysteresis_left < report.hysteresis_left) {
        report.move = ScaleMove::held;
        report.hysteresis_left = end.hysteresis_left;
      }
      watches[report.optimizer].skips.count_repeats(report);
      setup.sink(report);
    }
    watch(setup, check.record);
  }
  if (change_untold) {
    Report report = report_of(setup, Report::Kind::scale_change, end);
    report.move = change_in(end);
    setup.sink(report);
  }
  if (end.state_after != end.state_before && end.state_after != State::failed) {
    setup.sink(report_of(setup, Report::Kind::state_change, end));
  }
}

void Journal::watch(const Setup& setup, const Record& check) {
  // The scale is shared, so its warning is given once for all optimizers.
  const auto active = [&](Warning warning) {
    return warning == Warning::scale_below_one ? warns(warning)
                                               : watches[check.optimizer].warns(warning);
  };
  std::array<bool, all_warnings.size()> before{};
  std::ranges::transform(all_warnings, before.begin(), active);
  watches[check.optimizer].observe(check, setup.policy, optimizers > 1);
  for (std::size_t i = 0; i < all_warnings.size(); ++i) {
    if (active(all_warnings[i]) == before[i]) continue;
    Report report =
        report_of(setup, before[i] ? Report::Kind::withdrawal : Report::Kind::warning, check);
    report.warning = all_warnings[i];
    report.evidence.findings = check.findings;
    if (report.warning == Warning::diverging) {
      report.divergence = watches[check.optimizer].trends.divergence().value_or(Divergence{});
    }
    setup.sink(report);
  }
}

bool Journal::warns(Warning warning) const {
  return std::ranges::any_of(std::span(watches).first(optimizers),
                             [&](const Watch& each) { return each.warns(warning); });
}

machine::Optimizers Journal::checked() const {
  machine::Optimizers all = 0;
  for (const Entry& check : std::span(checks).first(check_count))
    all |= machine::bit(check.record.optimizer);
  return all;
}

}  // namespace scalekeeper
