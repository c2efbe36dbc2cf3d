/* Runs the C++ beside the model: from the same state, the same event must lead to the same state. */

#ifdef LOCKSTEP

c_decl { \#include "spec/bridge.h" }

c_code {
  static struct ModelView view(void) {
    const struct ModelView v = {
        now.scaling, now.lowest, now.first, now.highest, now.patience, now.measured,
        now.hysteresis, now.consecutive, now.settle, now.excuse_for, now.max_repairs,
        now.state, now.worst, now.cause, now.scale, now.hysteresis_left, now.calm, now.excuse,
        now.backed_off, now.descent_start, now.repairs,
        {now.had_vanished[0], now.had_vanished[1]},
        {now.descent[0], now.descent[1]}, {now.strikes[0], now.strikes[1]},
        now.event, now.who, now.reason, now.overflow, now.tiny, now.bad_loss,
        now.local_loss, now.in_reduction, now.proposal};
    return v;
  }
  static struct ModelView before;
  static int agrees;
}

inline code_before() { c_code { before = view(); } }
inline code_after() { c_code { agrees = code_agrees(before, view()); }; assert(c_expr { agrees }) }

#else

inline code_before() { skip }
inline code_after() { skip }

#endif
