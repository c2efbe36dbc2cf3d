// The device's back end: it unrolls the table at compile time.
#pragma once

#include <type_traits>

#include "scaler/machine/table.hpp"

namespace scalekeeper::machine {

template <class R, class Event>
SCALEKEEPER_HD bool row_accepts(const Event& event, State state, const Context& context) {
  if constexpr (!std::is_same_v<typename R::Evt, Event>) {
    return false;
  } else if constexpr (std::is_same_v<typename R::Guard, none>) {
    return state == R::Source::id;
  } else {
    return state == R::Source::id && R::Guard::holds(event, *context.policy, *context.memory);
  }
}

struct Walker {
  // Returns whether a row accepted the event.
  template <class Event>
  SCALEKEEPER_HD static bool process(const Event& event, State& state, const Context& context) {
    return walk(event, state, context, static_cast<Table*>(nullptr));
  }

 private:
  template <class R, class Event>
  SCALEKEEPER_HD static bool take(const Event& event, State& state, const Context& context) {
    if (!row_accepts<R>(event, state, context)) return false;
    if constexpr (std::is_same_v<typename R::Evt, Event>) {
      R::Action::perform(event, *context.policy, *context.memory);
      state = R::Target::id;  // MSM gives an internal row its source as its target.
    }
    return true;
  }

  template <class Event, class... Rows>
  SCALEKEEPER_HD static bool walk(const Event& event, State& state, const Context& context,
                                  boost::mp11::mp_list<Rows...>* /*table*/) {
    return (take<Rows>(event, state, context) || ...);
  }
};

}  // namespace scalekeeper::machine
