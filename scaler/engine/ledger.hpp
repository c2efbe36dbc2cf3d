// What the engine keeps beside the core, as a plain value that the host or a GPU thread runs.
// NOLINTBEGIN(*-c-arrays): std::array is host code
#pragma once

#include <cstdint>

#include "scalekeeper/engine.hpp"
#include "scaler/core.hpp"

namespace scalekeeper::engine {

// What is known of a check before the gradients are measured.
struct Check {
  std::uint32_t optimizer = 0;
  Writer writer = Writer::if_applied;
  Share share{};  // All but its census, loss and exponent.
  std::uint32_t rank = 0;
  Layout layout = Layout::shards;
  double max_norm = 0;  // 0: no clipping.
  double largest_norm = INFINITY;
  std::uint64_t polls = 0;  // That the host had made when it began the check.
  bool multiplies = false;  // A pass that multiplies must follow the decision.

  // The census also unscales.
  [[nodiscard]] SCALEKEEPER_HD bool one_pass() const { return share.evidence.findings.unscaled; }
};

// Why the machine was not asked.
enum class Trouble : std::uint8_t { none, no_gradients, scales_differ };

// What a call leaves for the host to report.
struct Entry {
  Record record;
  TensorName offender{};
  Trouble trouble = Trouble::none;
  std::uint64_t due = 0;  // The poll by which every rank's host has heard of it.
};

struct Outcome {
  Entry entry;
  float multiplier = 1;  // For the pass that follows.
  float grad_scale = 1;  // For the optimizer.
};

// Tensors that another rank counts add nothing to the norm, but an Inf in them still skips the
// step.
SCALEKEEPER_HD constexpr Census without_norm(Census census) {
  census.sum_squares = 0;
  return census;
}

struct Ledger {
  Core core;
  Loss loss{};
  Loss before_reduction{};
  machine::Optimizers loss_seen_by = 0;
  float marks[Mark::count] = {};

  [[nodiscard]] SCALEKEEPER_HD float scale() const { return power_of_two(core.memory.exponent); }

  SCALEKEEPER_HD void watch(Watched what, Loss value) {
    if (loss_seen_by != 0) loss = before_reduction = {};
    loss_seen_by = 0;
    Loss& watched = what == Watched::loss ? loss : before_reduction;
    watched = merge(watched, value);
  }

  // Sets the marks whose bits are given.
  SCALEKEEPER_HD void note(std::uint32_t bits) {
    for (std::uint32_t index = 0; bits >> index != 0; ++index) {
      if ((bits >> index & 1) != 0) marks[index] = scale();
    }
  }

  // What brings gradients from the marked scale to the present one.
  SCALEKEEPER_HD float catch_up(Mark mark, bool all) {
    const float ratio = marks[mark.index] > 0 ? scale() / marks[mark.index] : 1;
    if (all) marks[mark.index] = scale();
    return ratio;
  }

  SCALEKEEPER_HD Share share(const Check& check, const Census& census, const TensorName& offender) {
    Share mine = check.share;
    Findings& findings = mine.evidence.findings;
    findings.census = census;
    if ((loss_seen_by & machine::bit(check.optimizer)) == 0) {
      findings.loss = loss;
      // Alone, a rank cannot tell that the others' gradients were finite too.
      findings.finite_before_reduction = before_reduction.status == LossStatus::finite &&
                                         census.offenders() > 0 && !findings.loss_is_local;
    }
    loss_seen_by |= machine::bit(check.optimizer);
    set_rank(findings, check.rank);
    mine.evidence.offender = offender;
    mine.exponent = core.memory.exponent;
    return mine;
  }

  template <class Backend>
  SCALEKEEPER_HD Outcome decide(Policy policy, const Check& check, const Share* shares,
                                std::uint32_t count) {
    Findings findings = shares[0].evidence.findings;
    std::uint32_t offending = 0;
    bool has_gradients = false;
    bool all_wait = true;
    bool one_scale = true;
    for (std::uint32_t r = 0; r < count; ++r) {
      const Findings& next = shares[r].evidence.findings;
      if (next.census.first.precedes(findings.census.first)) offending = r;
      if (r > 0) findings = merge(findings, next, check.layout);
      has_gradients = has_gradients || shares[r].has_gradients;
      all_wait = all_wait && shares[r].waits;
      one_scale = one_scale && shares[r].exponent == core.memory.exponent;
    }
    findings.unscaled = check.one_pass();  // Each rank has its own way through the gradients.
    findings.flagged = findings.flagged || findings.census.norm() > check.largest_norm;
    policy.max_norm = check.max_norm;

    Outcome outcome;
    Entry& entry = outcome.entry;
    entry.trouble = !has_gradients ? Trouble::no_gradients
                    : one_scale    ? Trouble::none
                                   : Trouble::scales_differ;
    if (entry.trouble == Trouble::none) {
      entry.record = core.check<Backend>(policy, check.optimizer, findings);
    }
    entry.offender = shares[offending].evidence.offender;
    entry.due = all_wait ? 0 : check.polls + 1 + Engine::lag;
    share_out_multiplier(check, outcome);
    return outcome;
  }

 private:
  SCALEKEEPER_HD void share_out_multiplier(const Check& check, Outcome& outcome) {
    const Decision& decision = outcome.entry.record.decision;
    const bool unscales = decision.apply() || check.one_pass() || check.writer == Writer::always;
    const float multiplier = decision.apply()                ? decision.multiplier
                             : unscales && !check.one_pass() ? 1 / scale()
                                                             : 1;
    // The optimizer divides by the reciprocal, which has to be finite.
    if (check.writer == Writer::optimizer && multiplier > 0x1p-126F) {
      outcome.grad_scale = 1 / multiplier;
    } else if (check.writer != Writer::nobody) {
      outcome.multiplier = multiplier;
    }
    marks[Mark::found(check.optimizer).index] = scale();
    marks[Mark::left(check.optimizer).index] = unscales ? 1 : scale();
  }
};

}  // namespace scalekeeper::engine
// NOLINTEND(*-c-arrays)
