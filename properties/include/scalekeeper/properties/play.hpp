#pragma once

#include "scalekeeper/properties/history.hpp"

namespace scalekeeper::properties {

// Plays a scenario on scalekeeper's own Scaler, through its public API, with real tensors and one
// scaler for each rank. Throws std::logic_error if a call out of order is accepted or has an
// effect.
Trial play(const Scenario& scenario);

// What a Scaler with this config is held to.
Promises promises_of(const Config& config);

}  // namespace scalekeeper::properties
