#include "scaler/call_order.hpp"

#include <fmt/core.h>

#include "scalekeeper/report.hpp"

namespace scalekeeper {

void require_unchecked(machine::Optimizers checked, std::uint32_t optimizer) {
  if (optimizer >= max_optimizers) {
    throw UsageError(
        fmt::format("optimizer is {}, but must be below {}; use a second scaler for more",
                    optimizer, max_optimizers));
  }
  if ((checked & machine::bit(optimizer)) != 0) {
    throw UsageError(fmt::format(
        "optimizer {} was already checked in this step; call update() before checking it again",
        optimizer));
  }
}

void require_checked(machine::Optimizers checked) {
  if (checked == 0) {
    throw UsageError(
        "update() was called, but no optimizer was checked in this step; call check() first");
  }
}

void require_between_steps(machine::Optimizers checked, const char* call) {
  if (checked != 0) {
    throw UsageError(fmt::format("{}() was called after check(); call update() first", call));
  }
}

std::int32_t requested_exponent(machine::Optimizers checked, const Policy& policy, double scale) {
  require_between_steps(checked, "set_scale");
  if (policy.scaling != Scaling::dynamic) throw UsageError("set_scale() needs dynamic scaling");
  return nearest_exponent("the new scale", scale);
}

}  // namespace scalekeeper
