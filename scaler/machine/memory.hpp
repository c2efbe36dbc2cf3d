// What the machine remembers besides its state, and the events that it is told of.
#pragma once

#include <cstdint>

#include "scalekeeper/decision.hpp"
#include "scaler/policy.hpp"

namespace scalekeeper::machine {

// What a step's checks ask of the update. Ordered by severity; a step keeps the maximum.
enum class Outcome : std::uint8_t { unchecked, applied, vanished, not_the_scale, overflowed };

// One bit for each optimizer.
using Optimizers = std::uint64_t;
static_assert(max_optimizers == 8 * sizeof(Optimizers));

SCALEKEEPER_HD constexpr Optimizers bit(std::uint32_t optimizer) {
  return Optimizers{1} << optimizer;
}

struct Memory {
  std::int32_t exponent = 0;         // The scale is 2^exponent.
  std::int32_t hysteresis_left = 1;  // The overflow that finds this at 1 lowers the scale.
  std::int32_t calm_steps = 0;    // Applied steps since the scale last moved, up to `settle_steps`.
  std::int32_t excuse_steps = 0;  // Applied steps for which a bad loss explains nothing.
  std::int32_t descent_start = 0;  // The exponent at which the descent began, or 0 without one.
  std::int32_t repairs = 0;
  bool backed_off = false;  // The latest overflow or applied step was an unheld overflow.
  Outcome outcome = Outcome::unchecked;
  Reason reason = Reason::none;  // Of the latest check.
  Cause cause = Cause::none;
  Optimizers descending = 0;     // Had a curable overflow, and no finite check since.
  Optimizers blocks_growth = 0;  // Had two of them. The scale must not rise until a finite check.
  Optimizers had_vanished = 0;   // Had a skip for vanished gradients, and no applied check since.
  std::int32_t strikes[max_optimizers] = {};  // NOLINT(*-c-arrays): std::array is host code

  bool operator==(const Memory&) const = default;
};

SCALEKEEPER_HD constexpr Memory fresh_memory(const Policy& policy) {
  return {.exponent = policy.init_exponent, .hysteresis_left = policy.hysteresis};
}

// An optimizer's gradients were checked, and are finite after unscaling.
struct Finite {
  std::uint32_t optimizer;
  bool bad_loss;
  bool loss_is_local;  // Other ranks must decide alike without seeing this loss.
  bool vanished;       // The estimator's drop may have flushed them.
};

// An optimizer's gradients were checked, and are not.
struct Overflow {
  std::uint32_t optimizer;
  bool bad_loss;
  bool loss_is_local;
  bool in_reduction;
};

// The step ends. Any proposal is safe.
struct Update {
  std::int32_t proposal;
};

// The user sets the scale, between steps.
struct Reseed {
  std::int32_t exponent;
};

// The model was changed to cure the fault, between steps.
struct Repair {};

struct Reset {};

// What guards read and actions change. Both back ends pass it where MSM passes the machine.
struct Context {
  const Policy* policy;
  Memory* memory;
};

}  // namespace scalekeeper::machine
