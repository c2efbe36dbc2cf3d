#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "scalekeeper/config.hpp"

namespace scalekeeper {

struct DeepSpeedConfig {
  Config config;
  std::vector<std::string> notices;  // Risky settings, and settings that have no effect. Show them.
};

// Reads the text of a DeepSpeed JSON config, with comments and trailing commas, of up to 1 MiB.
// Throws ConfigError, which names the line of a syntax error or the key that is wrong.
[[nodiscard]] DeepSpeedConfig read_deepspeed_config(std::string_view text);

}  // namespace scalekeeper
