#include "analysis/log/entries.hpp"

#include <algorithm>

#include "analysis/text.hpp"

namespace scalekeeper::analysis {
namespace {

// A larger object is cut at a line break.
constexpr std::size_t object_limit = std::size_t{1} << 16;

bool is_break(char c) { return c == '\n' || c == '\r'; }
bool is_indent(char c) { return c == ' ' || c == '\t'; }
bool is_blank(char c) { return is_indent(c) || is_break(c); }

std::size_t skip(std::string_view text, std::size_t at, bool (*is_skipped)(char)) {
  while (at < text.size() && is_skipped(text[at])) ++at;
  return at;
}

// A document that was cut short must not swallow the lines of a log that follow it.
bool may_continue_an_object(std::string_view line) {
  if (line.empty() || std::string_view("\"}],").find(line[0]) != std::string_view::npos)
    return true;
  return line[0] != '{' && line.find_first_of(" :=") >= line.find_last_not_of(' ');
}

Entry up_to_break(std::string_view text, std::size_t begin, std::size_t end, bool is_closed) {
  return {begin, end, skip(text, end, is_break), is_closed};
}

// It ends where the next object of a list is announced, or with the line in which it is closed.
std::optional<Entry> object_at(std::string_view text, std::size_t begin) {
  int depth = 0;
  bool in_string = false;
  for (std::size_t at = begin; at < text.size(); ++at) {
    const char c = text[at];
    if (is_break(c)) {
      if (depth <= 0 || at > object_limit) return up_to_break(text, begin, at, depth <= 0);
      const std::size_t next = skip(text, at, is_blank);
      const std::size_t size = line_size(text.substr(next));
      if (next + size == text.size()) break;
      if (!may_continue_an_object(text.substr(next, size)))
        return up_to_break(text, begin, at, /*is_closed=*/false);
      in_string = false;
      at = next - 1;
    } else if (c == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (c == '\\' && at + 1 < text.size() && !is_break(text[at + 1])) ++at;
    } else if (c == '{' || c == '}') {
      depth += c == '{' ? 1 : -1;
    } else if (c == '[' || c == ',') {
      const std::size_t next = skip(text, at + 1, is_blank);
      if (next == text.size()) break;
      if (text[next] == '{') return Entry{begin, at, at, depth <= 0};
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<Entry> entry_at(std::string_view text, bool is_first_line, bool ends_the_log) {
  const bool may_be_listed = text.starts_with('[') || text.starts_with(',');
  const std::size_t begin = may_be_listed ? skip(text, 1, is_blank) : skip(text, 0, is_indent);
  const std::size_t after = skip(text, begin + 1, is_indent);
  const bool is_object =
      begin < text.size() && text[begin] == '{' &&
      (may_be_listed || is_first_line || after == text.size() || is_break(text[after]));
  if (is_object) {
    const std::optional<Entry> object = object_at(text, begin);
    if (object || !ends_the_log) return object;
    return Entry{begin, text.find_last_not_of("\r\n") + 1, text.size(), /*is_closed=*/false};
  }
  const std::size_t end = line_size(text);
  if ((end == text.size() || begin == text.size()) && !ends_the_log) return std::nullopt;
  return Entry{.end = end, .size = skip(text, end, is_break), .is_one_line = true};
}

}  // namespace scalekeeper::analysis
