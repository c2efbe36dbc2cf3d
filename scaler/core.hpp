// One step, from findings to a decision, as a plain value that the host or a GPU thread runs.
// It turns findings into events, asks the estimator, and leaves a record. No policy lives here.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/format.hpp"
#include "scalekeeper/decision.hpp"
#include "scalekeeper/evidence.hpp"
#include "scaler/estimators/classic.hpp"
#include "scaler/estimators/measured.hpp"
#include "scaler/machine/memory.hpp"

namespace scalekeeper {

// What one call did: all that is needed to write its reports later.
struct Record {
  enum class Kind : std::uint8_t { nothing, check, update, reseed, repair };

  Kind kind = Kind::nothing;
  std::uint64_t step = 0;
  State state_before = State::warmup;
  State state_after = State::warmup;
  std::int32_t exponent_before = 0;
  std::int32_t exponent_after = 0;
  std::int32_t hysteresis_left = 0;
  // Of a check:
  std::uint32_t optimizer = 0;
  std::int32_t strikes = 0;
  Findings findings;
  Decision decision;
};

SCALEKEEPER_HD inline float power_of_two(std::int32_t exponent) { return ::ldexpf(1, exponent); }

// Completes findings whose census was taken with no multiplier, or filled in by hand: whatever the
// counts say, the largest value must be finite after unscaling, and the figures must be numbers.
SCALEKEEPER_HD inline Findings audited(Findings findings, float inverse_scale) {
  Census& census = findings.census;
  if (!(census.max_abs >= 0 && census.max_abs <= rounding_limit(DType::fp32)) ||
      !(census.sum_squares >= 0 && census.sum_squares <= DBL_MAX)) {
    findings.flagged = true;
    census.max_abs = 0;
    census.sum_squares = 0;
  }
  census.max_abs = ::fabsf(census.max_abs);
  if (census.max_abs * inverse_scale > rounding_limit(DType::fp32)) {
    census.overflowing = greater<std::uint64_t>(census.overflowing, 1);
  }
  return findings;
}

SCALEKEEPER_HD inline bool overflowed(const Findings& findings) {
  const Census& census = findings.census;
  return findings.flagged ||
         (census.positive_inf | census.negative_inf | census.nan | census.overflowing) != 0;
}

SCALEKEEPER_HD inline double gradient_norm(const Findings& findings, float inverse_scale) {
  if (!findings.measured || findings.census.nan > 0) return NAN;
  return overflowed(findings) ? INFINITY : findings.census.norm() * inverse_scale;
}

struct Core {
  State state = State::warmup;
  machine::Memory memory;
  estimators::Measured measured;
  estimators::Classic classic;
  estimators::Summary summary;  // Of this step's checks so far.
  std::uint64_t steps = 0;
  std::uint64_t skips = 0;

  SCALEKEEPER_HD static Core fresh(const Policy& policy) {
    return {.memory = machine::fresh_memory(policy),
            .measured = estimators::Measured::starting_at(policy.init_exponent),
            .classic = {},
            .summary = {}};
  }

  template <class Backend>
  SCALEKEEPER_HD Record check(const Policy& policy, std::uint32_t optimizer,
                              const Findings& given) {
    const float inverse_scale = power_of_two(-memory.exponent);
    const Findings found = audited(given, inverse_scale);
    const bool vanished =
        found.measured && found.census.max_abs < 0x1p-14F && measured.overshot(memory.exponent);
    Record record =
        overflowed(found)
            ? send<Backend>(Record::Kind::check, policy,
                            machine::Overflow{optimizer, found.loss.bad(), found.loss_is_local,
                                              found.finite_before_reduction})
            : send<Backend>(
                  Record::Kind::check, policy,
                  machine::Finite{optimizer, found.loss.bad(), found.loss_is_local, vanished});
    record.optimizer = optimizer;
    record.strikes = memory.strikes[optimizer];
    record.findings = found;
    record.decision = decide(policy, found, inverse_scale);
    if (record.kind == Record::Kind::check) {
      summary.add(found);
      skips += record.decision.apply() ? 0 : 1;
    }
    return record;
  }

  template <class Backend>
  SCALEKEEPER_HD Record update(const Policy& policy) {
    const estimators::Observation seen{summary, memory.outcome, memory.exponent,
                                       state == State::warmup};
    const machine::Update event{policy.measured ? measured.propose(policy, seen)
                                                : classic.propose(policy, seen)};
    const Record record = send<Backend>(Record::Kind::update, policy, event);
    if (record.kind == Record::Kind::update) {
      ++steps;
      summary = {};
    }
    return record;
  }

  template <class Backend>
  SCALEKEEPER_HD Record reseed(const Policy& policy, std::int32_t exponent) {
    const Record record = send<Backend>(Record::Kind::reseed, policy, machine::Reseed{exponent});
    if (record.kind == Record::Kind::reseed)
      measured = estimators::Measured::starting_at(memory.exponent);
    return record;
  }

  // Between steps: the model was changed to cure the fault. The record is of kind `nothing` if the
  // run has failed, or has used up its `max_repairs`.
  template <class Backend>
  SCALEKEEPER_HD Record repair(const Policy& policy) {
    const bool descended = memory.descending != 0;
    const Record record = send<Backend>(Record::Kind::repair, policy, machine::Repair{});
    if (record.kind == Record::Kind::repair && descended)
      measured = estimators::Measured::starting_at(memory.exponent);
    return record;
  }

  template <class Backend>
  SCALEKEEPER_HD void reset(const Policy& policy) {
    Core next = fresh(policy);
    Backend::process(machine::Reset{}, state, {&policy, &memory});
    next.state = state;
    next.memory = memory;
    *this = next;
  }

  // An event that no row accepts leaves a record of kind `nothing`.
  template <class Backend, class Event>
  SCALEKEEPER_HD Record send(Record::Kind kind, const Policy& policy, const Event& event) {
    Record record;
    record.step = steps + 1;
    record.state_before = state;
    record.exponent_before = memory.exponent;
    if (Backend::process(event, state, {&policy, &memory})) record.kind = kind;
    record.state_after = state;
    record.exponent_after = memory.exponent;
    record.hysteresis_left = memory.hysteresis_left;
    return record;
  }

  SCALEKEEPER_HD Decision decide(const Policy& policy, const Findings& found,
                                 float inverse_scale) const {
    Decision decision{.action = state == State::failed          ? Action::failed
                                : memory.reason == Reason::none ? Action::apply
                                                                : Action::skip,
                      .reason = memory.reason,
                      .cause = memory.cause,
                      .grad_norm = gradient_norm(found, inverse_scale)};
    if (decision.apply()) {
      // The 1e-6 is that of PyTorch's clip_grad_norm_, so that results match it.
      const bool clips = policy.max_norm > 0 && found.measured;
      const double clip = clips ? lesser(policy.max_norm / (decision.grad_norm + 1e-6), 1.0) : 1;
      decision.multiplier = static_cast<float>(found.unscaled ? clip : clip * inverse_scale);
    }
    return decision;
  }

  bool operator==(const Core&) const = default;
};

}  // namespace scalekeeper
