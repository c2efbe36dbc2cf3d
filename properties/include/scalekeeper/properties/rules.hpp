// Each rule of spec/rules.md as one check over a trial.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "scalekeeper/properties/history.hpp"

namespace scalekeeper::properties {

struct Violation {
  std::size_t step;  // Counted from 1.
  std::string what;
};

struct Verdict {
  std::uint64_t cases = 0;  // How often the rule had something to say. 0: it did not apply.
  std::optional<Violation> violation;  // The first.
};

struct Rule {
  std::string_view name;
  Verdict (*judge)(const Trial& trial);
};

std::span<const Rule> rules();

// The first rule that the trial breaks, as "name: step N: what". Empty if all hold.
std::string first_violation(const Trial& trial);

}  // namespace scalekeeper::properties
