// Cuts a log's outline into entries. An entry is a line, or one object of a JSON document such as
// trainer_state.json, however that is indented. The JSON is not parsed, because such files hold
// NaN, are cut short, and can be larger than memory.
#pragma once

#include <cstddef>
#include <optional>
#include <string_view>

namespace scalekeeper::analysis {

struct Entry {
  std::size_t begin = 0;  // After the comma or bracket and the blanks that come before an object.
  std::size_t end = 0;    // Before the line breaks.
  std::size_t size = 0;
  bool is_closed = true;  // The same text is an entry wherever it stands.
  bool is_one_line = false;
};

// The entry that begins the text. Nothing if that depends on what follows the text.
// Only the first line of a log can be a whole document: any other is one of JSON Lines.
std::optional<Entry> entry_at(std::string_view text, bool is_first_line, bool ends_the_log);

}  // namespace scalekeeper::analysis
