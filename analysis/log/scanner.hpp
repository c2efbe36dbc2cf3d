// Turns the lines of a log into events.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "analysis/log/pattern.hpp"

namespace scalekeeper::analysis {

class Scanner {
 public:
  // Appends the line's events. Several messages may be glued together in it.
  void scan(std::string_view line, std::uint64_t number, std::vector<Event>& events);

  // The text of a DeepSpeed config that the latest line completed.
  std::optional<std::string> take_config();

 private:
  std::string_view without_escapes(std::string_view line);
  void gather_config(std::string_view text);

  Matcher matcher_;
  std::string plain_;
  std::string config_;
  int config_depth_ = 0;
};

}  // namespace scalekeeper::analysis
