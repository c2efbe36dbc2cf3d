// What rows do.
#pragma once

#include "scaler/machine/guards.hpp"
#include "scaler/machine/memory.hpp"

namespace scalekeeper::machine {

// Gives `Deed::perform(event, policy, memory)` the call signature of an MSM action.
template <class Deed>
struct Act {
  SCALEKEEPER_HD void operator()(const auto& event, const Context& context, const auto& /*source*/,
                                 const auto& /*target*/) const {
    Deed::perform(event, *context.policy, *context.memory);
  }
};

SCALEKEEPER_HD inline void conclude(Memory& memory, Outcome outcome, Reason reason) {
  memory.outcome = greater(memory.outcome, outcome);
  memory.reason = reason;
}

// On a check with finite gradients.
SCALEKEEPER_HD inline void end_descent(Memory& memory, std::uint32_t optimizer) {
  memory.strikes[optimizer] = 0;
  memory.descending &= ~bit(optimizer);
  memory.blocks_growth &= ~bit(optimizer);
  if (memory.descending == 0) memory.descent_start = 0;
}

// The highest exponent that an update may choose.
SCALEKEEPER_HD inline std::int32_t highest_allowed(const Policy& policy, const Memory& memory) {
  return memory.blocks_growth != 0 ? memory.exponent : policy.max_exponent;
}

// On a check.

struct accept : Act<accept> {
  SCALEKEEPER_HD static void perform(const Finite& event, const Policy& policy, Memory& memory) {
    conclude(memory, Outcome::applied, Reason::none);
    end_descent(memory, event.optimizer);
    memory.had_vanished &= ~bit(event.optimizer);
    // One more, as this step's own update counts it down.
    if (event.bad_loss && !event.loss_is_local) memory.excuse_steps = policy.excuse_steps + 1;
  }
};

struct skip_overflow : Act<skip_overflow> {
  SCALEKEEPER_HD static void perform(const Overflow& event, const Policy&, Memory& memory) {
    conclude(memory, Outcome::overflowed, Reason::overflow);
    if (memory.descending == 0) memory.descent_start = memory.exponent;
    memory.blocks_growth |= memory.descending & bit(event.optimizer);
    memory.descending |= bit(event.optimizer);
    memory.strikes[event.optimizer] = 0;
  }
};

struct skip_vanished : Act<skip_vanished> {
  SCALEKEEPER_HD static void perform(const Finite& event, const Policy&, Memory& memory) {
    conclude(memory, Outcome::vanished, Reason::vanished_gradients);
    end_descent(memory, event.optimizer);
    memory.had_vanished |= bit(event.optimizer);
  }
};

// A skip that no lower scale can cure.
struct strike : Act<strike> {
  SCALEKEEPER_HD static void perform(const Overflow& event, const Policy& policy, Memory& memory) {
    const bool scaled = dynamic::holds(event, policy, memory);
    const bool scale_to_blame = scaled && !loss_explains::holds(event, policy, memory);
    conclude(memory, scale_to_blame ? Outcome::overflowed : Outcome::not_the_scale,
             event.bad_loss       ? Reason::nonfinite_loss
             : event.in_reduction ? Reason::reduction_overflow
             : scaled             ? Reason::stuck_at_floor
                                  : Reason::nonfinite_gradients);
    ++memory.strikes[event.optimizer];
  }
};

struct give_up : Act<give_up> {
  SCALEKEEPER_HD static void perform(const Overflow& event, const Policy& policy, Memory& memory) {
    strike::perform(event, policy, memory);
    memory.outcome = Outcome::unchecked;
    memory.cause = memory.reason == Reason::nonfinite_loss        ? Cause::nonfinite_loss
                   : memory.reason == Reason::reduction_overflow  ? Cause::reduction_overflow
                   : memory.reason == Reason::nonfinite_gradients ? Cause::nonfinite_gradients
                                                                  : Cause::stuck_at_floor;
  }
};

// On an update. Each ends the step.

struct keep : Act<keep> {
  SCALEKEEPER_HD static void perform(const Update&, const Policy&, Memory& memory) {
    memory.outcome = Outcome::unchecked;
  }
};

struct track : Act<track> {
  SCALEKEEPER_HD static void perform(const Update& event, const Policy& policy, Memory& memory) {
    const std::int32_t next =
        clamped(event.proposal, memory.exponent, highest_allowed(policy, memory));
    const bool refill = policy.consecutive_hysteresis || event.proposal > memory.exponent;
    if (refill && memory.blocks_growth == 0) memory.hysteresis_left = policy.hysteresis;
    memory.calm_steps =
        next == memory.exponent ? lesser(memory.calm_steps + 1, policy.settle_steps) : 0;
    memory.excuse_steps = greater(memory.excuse_steps - 1, 0);
    memory.exponent = next;
    memory.backed_off = false;
    memory.outcome = Outcome::unchecked;
  }
};

struct hold : Act<hold> {
  SCALEKEEPER_HD static void perform(const Update&, const Policy&, Memory& memory) {
    --memory.hysteresis_left;
    memory.outcome = Outcome::unchecked;
  }
};

struct back_off : Act<back_off> {
  SCALEKEEPER_HD static void perform(const Update& event, const Policy& policy, Memory& memory) {
    memory.exponent = greater(lesser(event.proposal, memory.exponent - 1), policy.min_exponent);
    memory.calm_steps = 0;
    memory.backed_off = true;
    memory.outcome = Outcome::unchecked;
  }
};

struct climb_back : Act<climb_back> {
  SCALEKEEPER_HD static void perform(const Update& event, const Policy& policy, Memory& memory) {
    memory.exponent = clamped(event.proposal, memory.exponent, highest_allowed(policy, memory));
    memory.calm_steps = 0;
    memory.outcome = Outcome::unchecked;
  }
};

// At the user's request.

struct reseed : Act<reseed> {
  SCALEKEEPER_HD static void perform(const Reseed& event, const Policy& policy, Memory& memory) {
    memory.exponent = clamped(event.exponent, policy.min_exponent, policy.max_exponent);
    memory.calm_steps = 0;
    memory.descending = 0;
    memory.blocks_growth = 0;
    memory.descent_start = 0;
  }
};

struct forgive : Act<forgive> {
  SCALEKEEPER_HD static void perform(const Repair&, const Policy& policy, Memory& memory) {
    if (memory.descending != 0) {
      reseed::perform({greater(memory.exponent, memory.descent_start)}, policy, memory);
    }
    for (std::int32_t& strikes : memory.strikes) strikes = 0;
    memory.backed_off = false;
    ++memory.repairs;
  }
};

struct forget : Act<forget> {
  SCALEKEEPER_HD static void perform(const Reset&, const Policy& policy, Memory& memory) {
    memory = fresh_memory(policy);
  }
};

}  // namespace scalekeeper::machine
