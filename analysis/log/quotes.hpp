// Text from a log that is repeated in a finding.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "analysis/log/run.hpp"

namespace scalekeeper::analysis {

inline constexpr std::size_t longest_quote = 500;

// Cut to that length, and with control characters escaped.
std::string excerpt(std::string_view text);

// The origin or rescue in a line of our record, or in one of our messages. Nothing if the line is
// damaged.
std::optional<Finding> read_note(const Event& event);

}  // namespace scalekeeper::analysis
