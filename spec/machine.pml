/* One scaler's variables, and how it reacts to each event. Written from rules.md. */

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
byte scaling, patience, hysteresis, settle, excuse_for, optimizers, max_repairs;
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
bool had_vanished[2];  /* Since the optimizer's last applied check. */
short descent_start;   /* The scale at which the descent began, or 0 without one. */
byte repairs;

/* The event in hand, and the reason that it was given. */
byte event, who, reason;
bool overflow, tiny, bad_loss, local_loss, in_reduction;
short proposal;

/* Which optimizers this step has checked. The API refuses a second check. */
bool checked[2];

#define LOSS_EXPLAINS (bad_loss && excuse == 0 && !local_loss)

inline start() {
  state = WARMUP; worst = UNCHECKED; cause = R_NONE;
  scale = first; hysteresis_left = hysteresis; calm = 0; excuse = 0; backed_off = false;
  descent[0] = 0; descent[1] = 0; strikes[0] = 0; strikes[1] = 0;
  had_vanished[0] = false; had_vanished[1] = false; descent_start = 0; repairs = 0;
  checked[0] = false; checked[1] = false
}

inline strike(outcome, why) {
  reason = why;
  worst = MAX(worst, outcome);
  strikes[who]++;
  if
  :: strikes[who] >= patience ->
     state = FAILED; worst = UNCHECKED; cause = reason
  :: else
  fi
}

#define CURABLE (scale > lowest && (state == WARMUP || !LOSS_EXPLAINS))
#define CAUSE (bad_loss -> R_LOSS : (in_reduction -> R_REDUCTION : \
               (scaling == DYNAMIC -> R_FLOOR : R_GRADIENTS)))

#define DESCENDING (descent[0] > 0 || descent[1] > 0)

inline check() {
  if
  :: overflow && CURABLE ->
     descent_start = (DESCENDING -> descent_start : scale);
     reason = R_OVERFLOW; worst = OVERFLOWED; descent[who] = MIN(descent[who] + 1, 2);
     strikes[who] = 0
  :: overflow && !CURABLE ->
     strike((scaling == DYNAMIC && !LOSS_EXPLAINS -> OVERFLOWED : BLAMELESS), CAUSE)
  :: !overflow ->
     if
     :: measured && tiny && descent[who] > 0 && !had_vanished[who] ->
        reason = R_VANISHED; worst = MAX(worst, VANISHED); had_vanished[who] = true
     :: else ->
        reason = R_NONE; worst = MAX(worst, APPLIED); had_vanished[who] = false;
        excuse = (bad_loss && !local_loss -> excuse_for + 1 : excuse)
     fi;
     descent[who] = 0; strikes[who] = 0;
     descent_start = (DESCENDING -> descent_start : 0)
  fi
}

#define GROWTH_BLOCKED (descent[0] == 2 || descent[1] == 2)
#define TOP (GROWTH_BLOCKED -> scale : highest)

inline update() {
  if
  :: worst == APPLIED ->
     if
     :: state == WARMUP -> state = (scaling == DYNAMIC -> SEARCHING : STABLE)
     :: state == SEARCHING && calm + 1 >= settle -> state = STABLE
     :: else
     fi;
     if
     :: (consecutive || proposal > scale) && !GROWTH_BLOCKED -> hysteresis_left = hysteresis
     :: else
     fi;
     calm = (CLAMP(proposal, scale, TOP) == scale -> MIN(calm + 1, settle) : 0);
     scale = CLAMP(proposal, scale, TOP);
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

inline end_descents() {
  calm = 0; descent[0] = 0; descent[1] = 0; descent_start = 0
}

inline reseed() {
  state = (state == STABLE -> SEARCHING : state);
  scale = CLAMP(proposal, lowest, highest); end_descents()
}

inline repair() {
  if :: DESCENDING -> scale = MAX(scale, descent_start); end_descents() :: else fi;
  strikes[0] = 0; strikes[1] = 0; backed_off = false; repairs++
}

inline react() {
  if
  :: event == RESET -> start()
  :: event == CHECK && state != FAILED -> check(); checked[who] = true
  :: event == UPDATE && state != FAILED -> update(); checked[0] = false; checked[1] = false
  :: event == RESEED && state != FAILED && scaling == DYNAMIC -> reseed()
  :: event == REPAIR && state != FAILED && repairs < max_repairs -> repair()
  :: else
  fi
}

inline either(flag) { if :: flag = false :: flag = true fi }
