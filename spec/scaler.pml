/* A model of the loss scaler, written from rules.md.
 *
 * It shows, for each config in `configure` and any sequence of checks, updates and user calls:
 *   - the safety rules, as assertions;
 *   - no_endless_skipping, finds_a_scale and failed_is_final, in LTL;
 *   - with LOCKSTEP, that the C++ table takes every transition exactly as the model does, through
 *     Boost.MSM and through the device's walker.
 *
 * It takes on trust that a check is told truly whether the gradients are finite. The estimator is
 * not modelled: its proposal is arbitrary. Only finds_a_scale assumes something of it (`polite`).
 *
 * A scale is 2^scale here. Two waiting times, of 20 and 100 steps in the product, are shorter in
 * most configs; the code reads them from its policy, so it runs with the same values.
 */

#define DYNAMIC 0
#define FIXED   1
#define NONE    2

#define WARMUP    0
#define SEARCHING 1
#define STABLE    2
#define FAILED    3

/* The worst that a step's checks have found. */
#define UNCHECKED  0
#define APPLIED    1
#define VANISHED   2
#define BLAMELESS  3
#define OVERFLOWED 4

/* Why a check was skipped. The last four are also the causes of a failure. */
#define R_NONE      0
#define R_OVERFLOW  1
#define R_VANISHED  2
#define R_LOSS      3
#define R_FLOOR     4
#define R_GRADIENTS 5
#define R_REDUCTION 6

#define CHECK  1
#define UPDATE 2
#define RESEED 3
#define RESET  4
#define REPAIR 5

#define MIN(a, b) ((a) < (b) -> (a) : (b))
#define MAX(a, b) ((a) > (b) -> (a) : (b))
#define CLAMP(x, low, high) MIN(MAX(x, low), high)

/* The config. */
byte scaling, patience, hysteresis, settle, excuse_for, optimizers;
short lowest, highest, first;
bool measured, consecutive;

/* The machine. */
byte state, worst, cause;
short scale;
byte hysteresis_left;
byte calm;        /* Applied steps since the scale last moved. */
byte excuse;      /* Applied steps for which a bad loss explains nothing. */
bool backed_off;  /* The next overflow would make a burst. */
byte descent[2];  /* An optimizer's curable overflows since its last finite check: 0, 1 or more. */
byte strikes[2];

/* The event in hand, and the reason that it was given. */
byte event, who, reason;
bool overflow, tiny, bad_loss, local_loss, in_reduction;
short proposal;

/* Which optimizers this step has checked. The API refuses a second check. */
bool checked[2];

#define LOSS_EXPLAINS (bad_loss && excuse == 0 && !local_loss)

#include "observers.pml"
#include "lockstep.pml"

inline start() {
  state = WARMUP; worst = UNCHECKED; cause = R_NONE;
  scale = first; hysteresis_left = hysteresis; calm = 0; excuse = 0; backed_off = false;
  descent[0] = 0; descent[1] = 0; strikes[0] = 0; strikes[1] = 0;
  checked[0] = false; checked[1] = false
}

inline strike(outcome, why) {
  reason = why;
  worst = MAX(worst, outcome);
  strikes[who]++;
  if
  :: strikes[who] >= patience ->
     state = FAILED; worst = UNCHECKED;
     cause = (reason == R_VANISHED -> R_FLOOR : reason)
  :: else
  fi
}

#define CURABLE (scale > lowest && (state == WARMUP || !LOSS_EXPLAINS))
#define CAUSE (bad_loss -> R_LOSS : (in_reduction -> R_REDUCTION : \
               (scaling == DYNAMIC -> R_FLOOR : R_GRADIENTS)))

inline check() {
  if
  :: overflow && CURABLE ->
     reason = R_OVERFLOW; worst = OVERFLOWED; descent[who] = MIN(descent[who] + 1, 2)
  :: overflow && !CURABLE ->
     strike((scaling == DYNAMIC && !LOSS_EXPLAINS -> OVERFLOWED : BLAMELESS), CAUSE)
  :: !overflow && measured && tiny && descent[who] > 0 ->
     descent[who] = 0;
     strike(VANISHED, R_VANISHED)
  :: else ->
     reason = R_NONE; worst = MAX(worst, APPLIED); descent[who] = 0; strikes[who] = 0;
     excuse = (bad_loss && !local_loss -> excuse_for + 1 : excuse)
  fi
}

#define OWED (descent[0] == 2 || descent[1] == 2)
#define TOP (OWED -> scale : highest)

inline update() {
  if
  :: worst == APPLIED ->
     if
     :: state == WARMUP -> state = (scaling == DYNAMIC -> SEARCHING : STABLE)
     :: state == SEARCHING && calm + 1 >= settle -> state = STABLE
     :: else
     fi;
     if
     :: (consecutive || proposal > scale) && !OWED -> hysteresis_left = hysteresis
     :: else
     fi;
     calm = (CLAMP(proposal, lowest, TOP) == scale -> MIN(calm + 1, settle) : 0);
     scale = CLAMP(proposal, lowest, TOP);
     excuse = MAX(excuse - 1, 0);
     backed_off = false
  :: worst == VANISHED ->
     scale = CLAMP(proposal, scale, TOP); calm = 0
  :: worst == OVERFLOWED && hysteresis_left > 1 ->
     hysteresis_left--
  :: worst == OVERFLOWED && hysteresis_left <= 1 ->
     state = (state == STABLE && backed_off -> SEARCHING : state);
     scale = MAX(MIN(proposal, scale - 1), lowest); calm = 0; backed_off = true
  :: else
  fi;
  worst = UNCHECKED
}

inline reseed() {
  state = (state == STABLE -> SEARCHING : state);
  scale = CLAMP(proposal, lowest, highest); calm = 0; descent[0] = 0; descent[1] = 0
}

inline react() {
  if
  :: event == RESET -> start()
  :: event == CHECK && state != FAILED -> check(); checked[who] = true
  :: event == UPDATE && state != FAILED -> update(); checked[0] = false; checked[1] = false
  :: event == RESEED && state != FAILED && scaling == DYNAMIC -> reseed()
  :: else
  fi
}

inline either(flag) { if :: flag = false :: flag = true fi }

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

inline config(mode, low, start_at, high, patient, estimator, delay, refills, settles, excuses, count) {
  scaling = mode; lowest = low; first = start_at; highest = high; patience = patient;
  measured = estimator; hysteresis = delay; consecutive = refills;
  settle = settles; excuse_for = excuses; optimizers = count
}

inline configure() {
  if
  /*        scaling  min init  max  patience measured hysteresis consecutive settle excuse optimizers */
  :: config(DYNAMIC, -16,  16,  32,  8,      true,    1,         false,      2,     1,     1)
  :: config(DYNAMIC,   0,  16,  32,  8,      false,   2,         false,      2,     1,     1)
  :: config(DYNAMIC,  -1,   0,   1,  2,      true,    1,         false,      20,    100,   1)
  :: config(DYNAMIC,  -2,   2,   2,  3,      false,   3,         true,       3,     2,     1)
  :: config(DYNAMIC,  -2,   0,   2,  1,      true,    1,         false,      1,     1,     1)
  :: config(DYNAMIC,   3,   3,   3,  2,      true,    1,         false,      2,     1,     2)
  :: config(DYNAMIC, 124, 126, 126,  1,      false,   2,         false,      1,     1,     1)
  :: config(DYNAMIC,-126,-126,-124,  2,      true,    1,         false,      2,     1,     1)
  :: config(DYNAMIC,  -1,   1,   2,  3,      true,    1,         false,      2,     1,     2)
  :: config(DYNAMIC,   0,   1,   2,  2,      false,   2,         true,       2,     1,     2)
  :: config(FIXED,     7,   7,   7,  8,      true,    1,         false,      2,     1,     2)
  :: config(NONE,      0,   0,   0,  8,      true,    1,         false,      2,     1,     2)
  :: config(NONE,      0,   0,   0,  1,      true,    1,         false,      2,     1,     1)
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
