/* Lets Spin's verifier, which is C, run the C++ table. */
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

/* The model's variables of the same names. */
struct ModelView {
  int scaling, lowest, first, highest, patience, measured, hysteresis, consecutive, settle,
      excuse_for, max_repairs;
  int state, worst, cause, scale, hysteresis_left, calm, excuse, backed_off, descent_start, repairs;
  int had_vanished[2]; /* NOLINT(*-c-arrays) */
  int descent[2];      /* NOLINT(*-c-arrays) */
  int strikes[2];      /* NOLINT(*-c-arrays) */
  int event, who, reason, overflow, tiny, bad_loss, local_loss, in_reduction, proposal;
};

/* Whether both back ends turn `before` into `after`, with at most one row open to the event. */
int code_agrees(struct ModelView before, struct ModelView after);

#ifdef __cplusplus
}
#endif
