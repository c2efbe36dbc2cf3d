// The facts that rows depend on. A guard changes nothing.
#pragma once

#include "scaler/machine/memory.hpp"

namespace scalekeeper::machine {

// Gives `Fact::holds(event, policy, memory)` the call signature of an MSM guard.
template <class Fact>
struct Guard {
  SCALEKEEPER_HD bool operator()(const auto& event, const Context& context, const auto& /*source*/,
                                 const auto& /*target*/) const {
    return Fact::holds(event, *context.policy, *context.memory);
  }
};

// MSM's own And_ and Not_ are host code.
template <class... Facts>
struct All : Guard<All<Facts...>> {
  SCALEKEEPER_HD static bool holds(const auto& event, const Policy& policy, const Memory& memory) {
    return (Facts::holds(event, policy, memory) && ...);
  }
};

template <class Fact>
struct Not : Guard<Not<Fact>> {
  SCALEKEEPER_HD static bool holds(const auto& event, const Policy& policy, const Memory& memory) {
    return !Fact::holds(event, policy, memory);
  }
};

// A macro, since a lambda in a type cannot be both host and device code.
#define SCALEKEEPER_GUARD(name, condition)                                    \
  struct name : Guard<name> {                                                 \
    SCALEKEEPER_HD static bool holds([[maybe_unused]] const auto& event,      \
                                     [[maybe_unused]] const Policy& policy,   \
                                     [[maybe_unused]] const Memory& memory) { \
      return (condition);                                                     \
    }                                                                         \
  }

// On a check.
SCALEKEEPER_GUARD(dynamic, policy.scaling == Scaling::dynamic);
SCALEKEEPER_GUARD(above_floor, memory.exponent > policy.min_exponent);
SCALEKEEPER_GUARD(patient, memory.strikes[event.optimizer] + 1 < policy.patience);
SCALEKEEPER_GUARD(loss_explains,
                  event.bad_loss && !event.loss_is_local && memory.excuse_steps == 0);
SCALEKEEPER_GUARD(overshot,
                  policy.measured&& event.vanished &&
                      (memory.descending & ~memory.had_vanished & bit(event.optimizer)) != 0);

// On an update.
SCALEKEEPER_GUARD(all_applied, memory.outcome == Outcome::applied);
SCALEKEEPER_GUARD(scale_blameless, memory.outcome == Outcome::not_the_scale);
SCALEKEEPER_GUARD(vanished, memory.outcome == Outcome::vanished);
SCALEKEEPER_GUARD(overflowed, memory.outcome == Outcome::overflowed);
SCALEKEEPER_GUARD(hysteresis_left, memory.hysteresis_left > 1);
SCALEKEEPER_GUARD(burst, memory.backed_off);
SCALEKEEPER_GUARD(settled, memory.calm_steps + 1 >= policy.settle_steps);

// On a repair.
SCALEKEEPER_GUARD(repairs_left, memory.repairs < policy.max_repairs);

#undef SCALEKEEPER_GUARD

// A scale that is fixed or absent is always at its floor, so only a dynamic one can cure.
struct curable : All<above_floor, Not<loss_explains>> {};

}  // namespace scalekeeper::machine
