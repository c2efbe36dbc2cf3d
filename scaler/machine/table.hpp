// The policy. This table is its only copy: MSM runs it on the host, and the walker on the GPU.
//
// Guards on one state and event exclude each other, so the order of rows means nothing.
// An event that no row accepts changes nothing.
#pragma once

#include <boost/mp11/list.hpp>
#include <boost/msm/front/functor_row.hpp>
#include <boost/msm/front/states.hpp>

#include "scaler/machine/actions.hpp"
#include "scaler/machine/guards.hpp"

namespace scalekeeper::machine {

using boost::msm::front::none;
using boost::msm::front::Row;

template <State Id>
struct Named : boost::msm::front::state<> {
  static constexpr State id = Id;
};

struct Warmup : Named<State::warmup> {};
struct Searching : Named<State::searching> {};
struct Stable : Named<State::stable> {};
struct Failed : Named<State::failed> {};

// clang-format off
using Table = boost::mp11::mp_list<
  //  source     event     target     action         guard
  // Warmup: a bad loss may be one that trains well, so it does not yet stop the search.
  Row<Warmup,    Finite,   none,      accept,        Not<overshot>>,
  Row<Warmup,    Finite,   none,      skip_vanished, overshot>,
  Row<Warmup,    Overflow, none,      skip_overflow, above_floor>,
  Row<Warmup,    Overflow, none,      strike,        All<Not<above_floor>, patient>>,
  Row<Warmup,    Overflow, Failed,    give_up,       All<Not<above_floor>, Not<patient>>>,
  Row<Warmup,    Update,   Searching, track,         All<all_applied, dynamic>>,
  Row<Warmup,    Update,   Stable,    track,         All<all_applied, Not<dynamic>>>,
  Row<Warmup,    Update,   none,      keep,          scale_blameless>,
  Row<Warmup,    Update,   none,      climb_back,    vanished>,
  Row<Warmup,    Update,   none,      hold,          All<overflowed, hysteresis_left>>,
  Row<Warmup,    Update,   none,      back_off,      All<overflowed, Not<hysteresis_left>>>,
  Row<Warmup,    Reseed,   none,      reseed,        none>,
  Row<Warmup,    Repair,   none,      forgive,       repairs_left>,
  Row<Warmup,    Reset,    none,      forget,        none>,

  // Searching: until the scale has held for a while.
  Row<Searching, Finite,   none,      accept,        Not<overshot>>,
  Row<Searching, Finite,   none,      skip_vanished, overshot>,
  Row<Searching, Overflow, none,      skip_overflow, curable>,
  Row<Searching, Overflow, none,      strike,        All<Not<curable>, patient>>,
  Row<Searching, Overflow, Failed,    give_up,       All<Not<curable>, Not<patient>>>,
  Row<Searching, Update,   none,      track,         All<all_applied, Not<settled>>>,
  Row<Searching, Update,   Stable,    track,         All<all_applied, settled>>,
  Row<Searching, Update,   none,      keep,          scale_blameless>,
  Row<Searching, Update,   none,      climb_back,    vanished>,
  Row<Searching, Update,   none,      hold,          All<overflowed, hysteresis_left>>,
  Row<Searching, Update,   none,      back_off,      All<overflowed, Not<hysteresis_left>>>,
  Row<Searching, Reseed,   none,      reseed,        none>,
  Row<Searching, Repair,   none,      forgive,       repairs_left>,
  Row<Searching, Reset,    Warmup,    forget,        none>,

  // Stable: one overflow is a skipped step, and a burst starts a new search.
  Row<Stable,    Finite,   none,      accept,        Not<overshot>>,
  Row<Stable,    Finite,   none,      skip_vanished, overshot>,
  Row<Stable,    Overflow, none,      skip_overflow, curable>,
  Row<Stable,    Overflow, none,      strike,        All<Not<curable>, patient>>,
  Row<Stable,    Overflow, Failed,    give_up,       All<Not<curable>, Not<patient>>>,
  Row<Stable,    Update,   none,      track,         all_applied>,
  Row<Stable,    Update,   none,      keep,          scale_blameless>,
  Row<Stable,    Update,   none,      climb_back,    vanished>,
  Row<Stable,    Update,   none,      hold,          All<overflowed, hysteresis_left>>,
  Row<Stable,    Update,   none,      back_off,      All<overflowed, Not<hysteresis_left>, Not<burst>>>,
  Row<Stable,    Update,   Searching, back_off,      All<overflowed, Not<hysteresis_left>, burst>>,
  Row<Stable,    Reseed,   Searching, reseed,        dynamic>,
  Row<Stable,    Repair,   none,      forgive,       repairs_left>,
  Row<Stable,    Reset,    Warmup,    forget,        none>,

  // Failed: no row accepts a check or an update.
  Row<Failed,    Reset,    Warmup,    forget,        none>
>;
// clang-format on

}  // namespace scalekeeper::machine
