/* Two ranks as processes, each with its own scaler and its own losses.
 *
 * It shows ranks_agree, in any interleaving: the ranks take the same decisions, keep the same
 * state, fail on the same step, and never leave each other waiting.
 *   - With a group, their gradients may differ too. They exchange findings at each check.
 *   - Without one, they exchange nothing, and mark their loss as local.
 *
 * It takes on trust that replicas without a group have identical gradients, and that the estimator
 * is a function of what it is shown: an arbitrary one, which may even steer by a loss that is not
 * local. The properties check the real one. The machine is that of the lockstep in scaler.pml.
 *
 * With UNDECLARED the ranks without a group do not mark their loss. A test expects the
 * counterexample, which shows that the search can find one.
 */

#include "machine.pml"

bool group;

/* Each rank's copy of the machine's variables. A rank swaps its own in to react to an event. */
typedef Scaler {
  byte own_state, own_worst, own_cause, own_hysteresis, own_calm, own_excuse, own_descent;
  byte own_strikes;
  short own_scale, own_start;
  bool own_backed_off, own_vanished, applied
}
Scaler ranks[2];

inline swap_out(r) {
  ranks[r].own_state = state; ranks[r].own_worst = worst; ranks[r].own_cause = cause;
  ranks[r].own_hysteresis = hysteresis_left; ranks[r].own_calm = calm;
  ranks[r].own_excuse = excuse; ranks[r].own_descent = descent[0];
  ranks[r].own_strikes = strikes[0]; ranks[r].own_scale = scale; ranks[r].own_start = descent_start;
  ranks[r].own_backed_off = backed_off; ranks[r].own_vanished = had_vanished[0];
  start(); event = 0; reason = 0; proposal = 0; overflow = false; tiny = false; bad_loss = false
}

inline swap_in(r) {
  state = ranks[r].own_state; worst = ranks[r].own_worst; cause = ranks[r].own_cause;
  hysteresis_left = ranks[r].own_hysteresis; calm = ranks[r].own_calm;
  excuse = ranks[r].own_excuse; descent[0] = ranks[r].own_descent;
  strikes[0] = ranks[r].own_strikes; scale = ranks[r].own_scale; descent_start = ranks[r].own_start;
  backed_off = ranks[r].own_backed_off; had_vanished[0] = ranks[r].own_vanished
}

/* To each rank: its overflow, its tiny gradients, and the estimator's proposals for a step with a
 * good loss and with a bad one. */
chan batches[2] = [1] of { bool, bool, short, short };
/* The all-gather: a rank's overflow, tiny gradients and bad loss, for the other. */
chan findings[2] = [1] of { bool, bool, bool };
chan done = [2] of { bit };

proctype rank(bit me) {
  bool my_overflow, my_tiny, my_loss, its_overflow, its_tiny, its_loss;
  short if_good, if_bad;
end:
  do
  :: atomic {
       batches[me]?my_overflow, my_tiny, if_good, if_bad;
       either(my_loss)
     };
     if
     :: group && ranks[me].own_state != FAILED ->
        findings[1 - me]!my_overflow, my_tiny, my_loss;
        findings[me]?its_overflow, its_tiny, its_loss
     :: else -> its_tiny = true
     fi;
     d_step {
       swap_in(me);
       overflow = my_overflow || its_overflow; tiny = my_tiny && its_tiny;
       bad_loss = my_loss || its_loss;
       event = CHECK; react();
       ranks[me].applied = state != FAILED && reason == R_NONE;
       proposal = (bad_loss && !local_loss -> if_bad : if_good);
       event = UPDATE; react();
       swap_out(me);
       my_overflow = false; my_tiny = false; my_loss = false; if_good = 0; if_bad = 0;
       its_overflow = false; its_tiny = false; its_loss = false
     };
     done!1
  od
}

#define SAME(field) (ranks[0].field == ranks[1].field)

init {
  bool overflows[2], tinies[2];
  short if_good, if_bad;
  atomic {
    either(group);
#ifndef UNDECLARED
    local_loss = !group;
#endif
    if
    :: scaling = DYNAMIC; lowest = 0; first = 1; highest = 2; measured = true; hysteresis = 1
    :: scaling = DYNAMIC; lowest = 0; first = 1; highest = 1; measured = false; hysteresis = 2
    :: scaling = NONE; hysteresis = 1
    fi;
    patience = 2; settle = 2; excuse_for = 1;
    start(); swap_out(0); swap_out(1);
    run rank(0); run rank(1)
  };
  do
  :: atomic {
       either(overflows[0]); either(tinies[0]);
       if
       :: group -> either(overflows[1]); either(tinies[1])
       :: else -> overflows[1] = overflows[0]; tinies[1] = tinies[0]
       fi;
       select(if_good : lowest .. highest); select(if_bad : lowest .. highest);
       batches[0]!overflows[0], tinies[0], if_good, if_bad;
       batches[1]!overflows[1], tinies[1], if_good, if_bad;
       overflows[0] = false; overflows[1] = false; tinies[0] = false; tinies[1] = false;
       if_good = 0; if_bad = 0
     };
     done?1; done?1;
     /* ranks_agree. Only a local loss may name the cause differently. */
     assert(SAME(applied) && SAME(own_state) && SAME(own_scale) && SAME(own_strikes));
     assert(SAME(own_cause) || !group)
  od
}
