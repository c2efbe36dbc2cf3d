// The host's back end, Boost.MSM. Only msm.cpp pays for compiling it.
#pragma once

#include "scaler/machine/memory.hpp"

namespace scalekeeper::machine {

struct Msm {
  // Returns whether a row accepted the event.
  template <class Event>
  static bool process(const Event& event, State& state, const Context& context);
};

}  // namespace scalekeeper::machine
