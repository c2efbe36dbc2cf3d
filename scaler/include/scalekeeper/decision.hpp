#pragma once

#include <cstdint>
#include <string_view>

#include "scalekeeper/host_device.hpp"

namespace scalekeeper {

enum class State : std::uint8_t { warmup, searching, stable, failed };

enum class Action : std::uint8_t { apply, skip, failed };

// Why a step was not applied.
enum class Reason : std::uint8_t {
  none,
  overflow,             // A lower scale may cure it.
  vanished_gradients,   // The scale was lowered too far. All later reasons count toward `patience`.
  nonfinite_loss,       // The forward pass is at fault.
  stuck_at_floor,       // No lower scale is allowed.
  nonfinite_gradients,  // No dynamic scale is in use.
  reduction_overflow,   // Finite before the all-reduce and not after, with no lower scale to try.
};

// Why a run failed.
enum class Cause : std::uint8_t {
  none,
  nonfinite_loss,
  stuck_at_floor,
  nonfinite_gradients,
  reduction_overflow,
};

// What to do with one optimizer's gradients.
struct [[nodiscard]] Decision {
  Action action = Action::skip;
  Reason reason = Reason::none;
  Cause cause = Cause::none;
  // What the gradients must still be multiplied by, to unscale and clip them. 0 unless applied.
  float multiplier = 0;
  // The L2 norm after unscaling and before clipping. Inf or NaN as the gradients are, and NaN when
  // they were not measured.
  double grad_norm = 0;

  [[nodiscard]] SCALEKEEPER_HD constexpr bool apply() const { return action == Action::apply; }
};

// The enumerator's own name, such as "stuck_at_floor".
std::string_view to_string(State state);
std::string_view to_string(Action action);
std::string_view to_string(Reason reason);
std::string_view to_string(Cause cause);

}  // namespace scalekeeper
