// Rewrites the state of an older checkpoint format as the current one.
#pragma once

#include <nlohmann/json_fwd.hpp>

namespace scalekeeper {

// `defaults` is a new scaler's state in the current format, with one check.
// Returns false if `state` is not shaped like format 1. Ranges are left to the reader to check.
bool migrate_from_format_1(nlohmann::json& state, const nlohmann::json& defaults);

}  // namespace scalekeeper
