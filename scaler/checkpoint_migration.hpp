// Rewrites the state of an older checkpoint format as the current one.
#pragma once

#include <nlohmann/json_fwd.hpp>

namespace scalekeeper {

// Returns false if `state` is not shaped like format 1. Ranges are left to the reader to check.
bool migrate_from_format_1(nlohmann::json& state);

}  // namespace scalekeeper
