// Gathers a DeepSpeed config that is printed over several lines of a log, and checks it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "analysis/log/explain.hpp"

namespace scalekeeper::analysis {

class PrintedConfig {
 public:
  // The line in which a config begins.
  void begin(std::string_view line, std::uint64_t number);
  void add(std::string_view line);
  [[nodiscard]] bool open() const { return depth_ > 0; }

  // What the config that has just ended says of the scale, once.
  [[nodiscard]] bool has_event() const { return event_.has_value(); }
  Event take_event() { return *std::exchange(event_, std::nullopt); }
  [[nodiscard]] const std::vector<Finding>& findings() const { return findings_; }

 private:
  void gather(std::string_view text);
  void check();
  void note(const std::string& notice);

  std::string text_;
  int depth_ = 0;
  std::uint64_t first_line_ = 0;
  std::optional<Event> event_;
  std::vector<Finding> findings_;
};

}  // namespace scalekeeper::analysis
