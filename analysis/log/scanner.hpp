// Turns the lines of a log into events. Each line stands alone, so any thread can take any.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "analysis/log/event.hpp"

namespace scalekeeper::analysis {

// The line without colour codes, and with ordinary spaces. It may be kept in `storage`.
std::string_view plain(std::string_view line, std::string& storage);

// A launcher's label, such as "3:", "[rank3]:", "node07:" or "[1,3]<stdout>:", with its colon.
std::string_view label_of(std::string_view line);

// Appends the events of a plain line. Several messages may be glued together in it.
void scan(std::string_view line, std::uint64_t number, std::vector<Event>& events);

}  // namespace scalekeeper::analysis
