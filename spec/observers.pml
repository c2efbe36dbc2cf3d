/* The rules, stated over what the model does. Nothing here affects it.
 *
 * Four rules are not about the machine, and are left to the properties: skip_changes_nothing,
 * resume_is_exact, no_regret, and reports_tell_the_truth, of which only the reasons appear here.
 * ranks.pml has ranks_agree.
 */

bool kind;  /* See choose_event. */

hidden short scale_was;
hidden byte state_was, worst_was, repairs_was;

inline remember() { scale_was = scale; state_was = state; worst_was = worst; repairs_was = repairs }

#define REPAIRED (repairs > repairs_was)

#ifdef LIVENESS

/* The latest event. */
bool applied, skipped, by_user, was_reset, repaired, impolite;

inline maybe_turn_kind() { if :: state != FAILED -> kind = true :: true fi }

inline observe() {
  applied = event == CHECK && state_was != FAILED && who == 0 && reason == R_NONE;
  skipped = event == CHECK && state_was != FAILED && who == 0 && reason != R_NONE;
  by_user = event == RESEED || event == RESET;
  was_reset = event == RESET;
  repaired = REPAIRED;
  impolite = event == UPDATE && worst_was == APPLIED && state == SEARCHING && proposal != scale_was
}

/* The optimizers are alike, so the claim about the first covers both. */
ltl no_endless_skipping { ([]<> skipped) -> ([]<> (applied || by_user)) }

/* Repairs are no way out of the claim above, and are themselves finite. */
ltl rescue_ends { ([]<> repaired) -> ([]<> was_reset) }

/* The assumption: during a search, the estimator sooner or later stops moving the scale on
 * applied steps. */
#define polite (!impolite)
ltl finds_a_scale { ((<> kind) && (<>[] polite)) -> ([]<> (state == STABLE)) }

/* Without the assumption it is false. A test expects the counterexample, which shows that the
 * search for cycles can find one. */
ltl finds_a_scale_unaided { (<> kind) -> ([]<> (state == STABLE)) }

ltl failed_is_final { [] ((state == FAILED) -> ((state == FAILED) W was_reset)) }

#else

bool overflowed;     /* In this step. */
bool only_bad_loss;  /* This step has a skip, and each had an unexcused bad loss after warmup. */
bool other_skip;
byte bad_batches[2]; /* Overflows since the last applied check, up to `patience`. */
short skips;           /* The first optimizer's skips in a row, counted where the range is small. */

inline maybe_turn_kind() { skip }

inline observe() {
  /* scale_in_bounds */
  assert(lowest <= scale && scale <= highest && -126 <= scale && scale <= 126);
  /* failed_is_final */
  assert(state_was != FAILED || event == RESET || (state == FAILED && scale == scale_was));
  /* Without a dynamic scale, nothing is searched. */
  assert(scaling == DYNAMIC || state != SEARCHING);
  if
  :: event == CHECK && state_was != FAILED ->
     /* applied_is_finite */
     assert(!overflow || reason != R_NONE);
     /* same_scale_both_ways: the scale stands until the update. */
     assert(scale == scale_was);
     /* reports_tell_the_truth: a reason is a fact. */
     assert((reason != R_LOSS || bad_loss) && (reason != R_FLOOR || scale == lowest) &&
            (reason != R_GRADIENTS || scaling != DYNAMIC) && (reason != R_VANISHED || tiny));
     bad_batches[who] = (reason == R_NONE -> 0 : MIN(bad_batches[who] + overflow, patience));
     /* no_false_failure */
     assert(state != FAILED || bad_batches[who] >= patience);
     skips = (who != 0 || highest - lowest > 4 || patience > 8 -> skips : (reason == R_NONE -> 0 : skips + 1));
     /* no_endless_skipping and rescue_ends, with their bound */
     assert(skips <= 2 * patience * (highest - lowest + hysteresis + 2));
     overflowed = overflowed || overflow;
     other_skip = other_skip || (reason != R_NONE && !(overflow && state != WARMUP && LOSS_EXPLAINS));
     only_bad_loss = (only_bad_loss || reason != R_NONE) && !other_skip
  :: event == UPDATE || event == RESET ->
     /* overflow_never_raises */
     assert(event == RESET || !overflowed || scale <= scale_was);
     /* only_a_skip_lowers */
     assert(event == RESET || overflowed || scale >= scale_was);
     /* bad_loss_keeps_scale */
     assert(event == RESET || !only_bad_loss || (scale == scale_was && state == state_was));
     overflowed = false; only_bad_loss = false; other_skip = false
  :: else
  fi;
  if
  :: event == RESET -> bad_batches[0] = 0; bad_batches[1] = 0; skips = 0
  :: event == RESEED -> skips = 0
  :: REPAIRED ->
     /* A repair forgives every strike, never lowers the scale, and starts the counts again. */
     assert(strikes[0] + strikes[1] == 0 && scale >= scale_was && repairs <= max_repairs);
     bad_batches[0] = 0; bad_batches[1] = 0; skips = 0
  :: else
  fi
}

#endif
