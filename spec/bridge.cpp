#include "spec/bridge.h"

#include <algorithm>
#include <array>
#include <boost/mp11/algorithm.hpp>
#include <cstdio>

#include "scaler/machine/msm.hpp"
#include "scaler/machine/walker.hpp"

namespace scalekeeper::machine {
namespace {

namespace mp = boost::mp11;
constexpr std::size_t row_count = mp::mp_size<Table>::value;

// The verifier ends through exit(), which prints this.
struct Tally {
  std::array<bool, row_count> reached{};
  unsigned long long transitions = 0;

  ~Tally() {
    std::printf("lockstep: %llu transitions compared, %td of %zu rows reached, %s\n", transitions,
                std::ranges::count(reached, true), row_count,
                std::ranges::count(reached, false) == 0 ? "every row" : "ROWS MISSED");
  }
} tally;

Policy policy_of(const ModelView& view) {
  return {.scaling = static_cast<Scaling>(view.scaling),
          .measured = view.measured != 0,
          .consecutive_hysteresis = view.consecutive != 0,
          .init_exponent = view.first,
          .min_exponent = view.lowest,
          .max_exponent = view.highest,
          .patience = view.patience,
          .hysteresis = view.hysteresis,
          .settle_steps = view.settle,
          .excuse_steps = view.excuse_for,
          .max_repairs = view.max_repairs};
}

// The model's second optimizer stands for the code's last.
std::uint32_t optimizer_of(int who) { return who == 0 ? 0 : max_optimizers - 1; }

// Every field comes from the model, so agreement on each transition is agreement on every run.
Memory memory_of(const ModelView& view) {
  constexpr std::array causes{Cause::none,
                              Cause::none,
                              Cause::none,
                              Cause::nonfinite_loss,
                              Cause::stuck_at_floor,
                              Cause::nonfinite_gradients,
                              Cause::reduction_overflow};
  Memory memory{.exponent = view.scale,
                .hysteresis_left = view.hysteresis_left,
                .calm_steps = view.calm,
                .excuse_steps = view.excuse,
                .descent_start = view.descent_start,
                .repairs = view.repairs,
                .backed_off = view.backed_off != 0,
                .outcome = static_cast<Outcome>(view.worst),
                .reason = static_cast<Reason>(view.reason),
                .cause = causes.at(view.cause)};
  for (const int who : {0, 1}) {
    memory.descending |= view.descent[who] > 0 ? bit(optimizer_of(who)) : 0;
    memory.had_vanished |= view.had_vanished[who] != 0 ? bit(optimizer_of(who)) : 0;
    memory.blocks_growth |= view.descent[who] > 1 ? bit(optimizer_of(who)) : 0;
    memory.strikes[optimizer_of(who)] = view.strikes[who];
  }
  return memory;
}

template <class Event>
bool agrees(const Event& event, const ModelView& before, const ModelView& after) {
  const Policy policy = policy_of(before);
  Memory start = memory_of(before);
  const Memory expected = memory_of(after);

  int open_rows = 0;
  mp::mp_for_each<mp::mp_iota_c<row_count>>([&](auto index) {
    if (!row_accepts<mp::mp_at<Table, decltype(index)>>(event, static_cast<State>(before.state),
                                                        {&policy, &start}))
      return;
    ++open_rows;
    tally.reached[index] = true;
  });
  ++tally.transitions;

  const auto backend_agrees = [&]<class Backend>(Backend, const char* name) {
    auto state = static_cast<State>(before.state);
    Memory memory = start;
    const bool accepted = Backend::process(event, state, {&policy, &memory});
    if (accepted == (open_rows == 1) && state == static_cast<State>(after.state) &&
        memory == expected)
      return true;
    std::printf("lockstep: %s differs from the model on event %d in state %d\n", name, before.event,
                before.state);
    return false;
  };
  if (open_rows > 1)
    std::printf("lockstep: guards overlap on event %d in state %d\n", before.event, before.state);
  return open_rows <= 1 && backend_agrees(Msm{}, "MSM") && backend_agrees(Walker{}, "the walker");
}

}  // namespace
}  // namespace scalekeeper::machine

int code_agrees(ModelView before, ModelView after) {
  using namespace scalekeeper::machine;  // NOLINT(google-build-using-namespace)
  const auto on = [&](const auto& event) { return agrees(event, before, after) ? 1 : 0; };
  const std::uint32_t optimizer = optimizer_of(before.who);
  if (before.event == 2) return on(Update{before.proposal});
  if (before.event == 3) return on(Reseed{before.proposal});
  if (before.event == 4) return on(Reset{});
  if (before.event == 5) return on(Repair{});
  if (before.overflow == 0)
    return on(Finite{optimizer, before.bad_loss != 0, before.local_loss != 0, before.tiny != 0});
  return on(
      Overflow{optimizer, before.bad_loss != 0, before.local_loss != 0, before.in_reduction != 0});
}
