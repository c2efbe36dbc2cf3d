/* A model of the loss scaler, written from rules.md.
 *
 * It shows, for each config in `configure` and any sequence of checks, updates and user calls:
 *   - the safety rules, as assertions;
 *   - no_endless_skipping, rescue_ends, finds_a_scale and failed_is_final, in LTL;
 *   - with LOCKSTEP, that the C++ table takes every transition exactly as the model does, through
 *     Boost.MSM and through the device's walker.
 *
 * It takes on trust that a check is told truly whether the gradients are finite. The estimator is
 * not modelled: its proposal is arbitrary. Only finds_a_scale assumes something of it (`polite`).
 *
 * A scale is 2^scale here. Two waiting times, of 20 and 100 steps in the product, are shorter in
 * most configs, and so are the patience and the number of repairs; the code reads them from its
 * policy, so it runs with the same values.
 */

#include "machine.pml"
#include "observers.pml"
#include "lockstep.pml"

/* Anything may happen, until the world turns kind for good: then losses are finite, gradients do
 * not vanish, the floor never overflows, and the user leaves the scaler alone. Any scale above
 * the floor may still overflow or not, which covers every choice of a usable scale. */
inline choose_event() {
  if
  :: event = CHECK;
     if
     :: !checked[0] -> who = 0
     :: !checked[1] && optimizers == 2 -> who = 1
     :: else -> event = UPDATE
     fi
  :: worst != UNCHECKED || !kind -> event = UPDATE
  :: !kind && worst == UNCHECKED -> event = RESEED
  :: !kind && worst == UNCHECKED -> event = REPAIR
  :: !kind -> event = RESET
  fi;
  if
  :: event == CHECK && kind -> if :: scale > lowest -> overflow = true :: true fi
  :: event == CHECK && !kind ->
     either(overflow); either(bad_loss); either(local_loss);
     if
     :: overflow -> either(in_reduction)
     :: else -> either(tiny)
     fi
  :: (event == UPDATE && worst != UNCHECKED) || event == RESEED ->
     /* One beyond each bound stands for everything beyond it. */
     proposal = lowest - 1;
     do :: proposal <= highest -> proposal++ :: break od
  :: else
  fi
}

inline config(mode, low, start_at, high, patient, estimator, delay, refills, settles, excuses, count, fixes) {
  scaling = mode; lowest = low; first = start_at; highest = high; patience = patient;
  measured = estimator; hysteresis = delay; consecutive = refills;
  settle = settles; excuse_for = excuses; optimizers = count; max_repairs = fixes
}

inline configure() {
  if
  /*        scaling  min init  max  patience measured hysteresis consecutive settle excuse optimizers repairs */
  :: config(DYNAMIC,  -4,   4,   8,  3,      true,    1,         false,      1,     1,     1,         0)
  :: config(DYNAMIC,   0,   2,   4,  32,     false,   2,         false,      2,     1,     1,         1)
  :: config(DYNAMIC,  -1,   0,   1,  2,      true,    1,         false,      20,    100,   1,         0)
  :: config(DYNAMIC,  -2,   2,   2,  3,      false,   3,         true,       3,     2,     1,         1)
  :: config(DYNAMIC,  -2,   0,   2,  1,      true,    1,         false,      1,     1,     1,         2)
  :: config(DYNAMIC,  -2,   0,   2,  3,      true,    1,         false,      2,     1,     1,         3)
  :: config(DYNAMIC,   3,   3,   3,  2,      true,    1,         false,      2,     1,     2,         1)
  :: config(DYNAMIC, 124, 126, 126,  1,      false,   2,         false,      1,     1,     1,         1)
  :: config(DYNAMIC,-126,-126,-124,  2,      true,    1,         false,      2,     1,     1,         1)
  :: config(DYNAMIC,   0,   1,   2,  2,      true,    1,         false,      2,     1,     2,         1)
  :: config(DYNAMIC,   0,   1,   2,  2,      false,   2,         true,       2,     1,     2,         0)
  :: config(FIXED,     7,   7,   7,  8,      true,    1,         false,      2,     1,     2,         1)
  :: config(NONE,      0,   0,   0,  8,      true,    1,         false,      2,     1,     2,         1)
  :: config(NONE,      0,   0,   0,  1,      true,    1,         false,      2,     1,     1,         0)
  fi
}

active proctype trainer() {
  atomic { configure(); start() };
  do
  :: atomic {
       maybe_turn_kind();
       choose_event();
       d_step {
         remember(); code_before();
         react();
         code_after(); observe();
         event = 0; who = 0; reason = 0; proposal = 0; overflow = false; tiny = false;
         bad_loss = false; local_loss = false; in_reduction = false
       }
     }
  od
}
