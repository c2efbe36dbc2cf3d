// The public names of enumerators.
#include <array>

#include "scalekeeper/decision.hpp"
#include "scalekeeper/report.hpp"

namespace scalekeeper {
namespace {

std::string_view pick(auto value, auto... names) {
  return std::array<std::string_view, sizeof...(names)>{names...}.at(
      static_cast<std::size_t>(value));
}

}  // namespace

std::string_view to_string(State state) {
  return pick(state, "warmup", "searching", "stable", "failed");
}

std::string_view to_string(Action action) { return pick(action, "apply", "skip", "failed"); }

std::string_view to_string(Reason reason) {
  return pick(reason, "none", "overflow", "vanished_gradients", "nonfinite_loss", "stuck_at_floor",
              "nonfinite_gradients", "reduction_overflow");
}

std::string_view to_string(Cause cause) {
  return pick(cause, "none", "nonfinite_loss", "stuck_at_floor", "nonfinite_gradients",
              "reduction_overflow");
}

std::string_view to_string(Warning warning) {
  return pick(warning, "diverging", "stalling", "scale_below_one", "loss_not_finite",
              "clipped_while_scaled");
}

std::string_view to_string(Severity severity) { return pick(severity, "info", "warning", "error"); }

std::string_view to_string(Report::Kind kind) {
  return pick(kind, "skip", "failure", "scale_change", "state_change", "warning", "withdrawal",
              "notice");
}

}  // namespace scalekeeper
