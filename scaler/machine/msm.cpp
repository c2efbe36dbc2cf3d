#include "scaler/machine/msm.hpp"

#include <boost/mp11/mpl.hpp>
#include <boost/msm/back/state_machine.hpp>
#include <boost/msm/front/state_machine_def.hpp>

#include "scaler/machine/table.hpp"

namespace scalekeeper::machine {
namespace {

// NOLINTBEGIN(readability-identifier-naming): MSM looks these names up
struct Front : boost::msm::front::state_machine_def<Front>, Context {
  explicit Front(const Context& context) : Context(context) {}

  using initial_state = Warmup;
  using transition_table = Table;
  using no_message_queue = void;  // Actions raise no events, and a queue would allocate.
  using no_exception_thrown = void;

  // The default asserts. Here an event without a row is simply not accepted.
  void no_transition(const auto& /*event*/, const auto& /*machine*/, int /*state*/) {}
};

using Back = boost::msm::back::state_machine<Front>;

// MSM sets its current state only when it is deserialised. This archive holds nothing else.
struct StateArchive {
  int id;

  StateArchive& operator&(int (&regions)[1]) {  // NOLINT(*-c-arrays)
    regions[0] = id;
    return *this;
  }
  StateArchive& operator&(const auto& /*other*/) { return *this; }
};
// NOLINTEND(readability-identifier-naming)

template <class S>
constexpr bool numbered_alike =
    boost::msm::back::get_state_id<Back::stt, S>::value == static_cast<int>(S::id);

static_assert(numbered_alike<Warmup> && numbered_alike<Searching> && numbered_alike<Stable> &&
              numbered_alike<Failed>);

}  // namespace

// The state lives with the caller as a plain value, where it can be copied, stored and sent to a
// GPU. A back end is a few words, so each event gets a new one.
template <class Event>
bool Msm::process(const Event& event, State& state, const Context& context) {
  Back back(context);
  StateArchive archive{static_cast<int>(state)};
  back.serialize(archive, 0);
  const bool accepted = back.process_event(event) == boost::msm::back::HANDLED_TRUE;
  state = static_cast<State>(back.current_state()[0]);
  return accepted;
}

template bool Msm::process(const Finite&, State&, const Context&);
template bool Msm::process(const Overflow&, State&, const Context&);
template bool Msm::process(const Update&, State&, const Context&);
template bool Msm::process(const Reseed&, State&, const Context&);
template bool Msm::process(const Repair&, State&, const Context&);
template bool Msm::process(const Reset&, State&, const Context&);

}  // namespace scalekeeper::machine
