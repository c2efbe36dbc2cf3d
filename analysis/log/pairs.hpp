// Finds the values in a line, each with its key, as in `loss=0.0`, `"loss": "nan"` or `loss 0.0`.
// Lines here are outlines: each run of digits is one 0.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "analysis/log/vocabulary.hpp"

namespace scalekeeper::analysis {

struct Value {
  enum class Kind : std::uint8_t { number, nan, inf, yes, no, null };

  Kind kind = Kind::null;
  std::size_t begin = 0;
  std::size_t end = 0;

  [[nodiscard]] bool is_bad() const { return kind == Kind::nan || kind == Kind::inf; }
};

struct Pair {
  std::string key;  // In its normal form.
  Role role;
  std::size_t begin = 0;  // Of the key's last name, or of a table's cell.
  Value value;
};

bool is_in_name(char c);

// The value that begins at `at` in lower-case text, if one does.
std::optional<Value> value_at(std::string_view text, std::size_t at);

// `lower` is `outline` in lower case, and parts of it that were read already may be blanked out.
std::vector<Pair> find_pairs(std::string_view outline, std::string_view lower);

// What blanked-out text is replaced with. No key reaches across it.
inline constexpr char blanked = '\x01';

}  // namespace scalekeeper::analysis
