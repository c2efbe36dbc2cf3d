#pragma once

#include <nlohmann/json.hpp>
#include <string_view>

namespace scalekeeper {

// Parses JSON as people type it and DeepSpeed accepts it: with #, // and /* */ comments, and with
// trailing commas. Throws ConfigError for bad syntax, a repeated key, or a huge or deep document.
nlohmann::json parse_relaxed_json(std::string_view text);

}  // namespace scalekeeper
