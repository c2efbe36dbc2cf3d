// Refuses calls that come out of order, before they change anything. Each throws UsageError.
#pragma once

#include <cstdint>

#include "scaler/machine/memory.hpp"

namespace scalekeeper {

// `checked` holds the optimizers that were checked since the last update.
void require_unchecked(machine::Optimizers checked, std::uint32_t optimizer);
void require_checked(machine::Optimizers checked);
void require_between_steps(machine::Optimizers checked, const char* call);

// The exponent that set_scale() asks for. Also throws ConfigError.
std::int32_t requested_exponent(machine::Optimizers checked, const Policy& policy, double scale);

}  // namespace scalekeeper
