#include "analysis/log/json_lines.hpp"

#include <algorithm>
#include <utility>

#include "analysis/log/regex.hpp"

namespace scalekeeper::analysis {
namespace {

constexpr std::size_t depth_limit = 64;
constexpr std::size_t line_limit = std::size_t{1} << 16;

std::string_view without_indent(std::string_view line) {
  std::size_t indent = 0;
  while (indent < line.size() && (line[indent] == ' ' || line[indent] == '\t')) ++indent;
  return line.substr(indent);
}

// A document that was cut short must not swallow the lines of a log that follow it.
bool may_be_json(std::string_view line) {
  if (line.empty() || std::string_view("\"{}],").find(line[0]) != std::string_view::npos)
    return true;
  return line.find_first_of(" :=") >= line.find_last_not_of(' ');
}

}  // namespace

bool JsonLines::opens_document(std::string_view line) {
  static const Regex holds_objects(R"(^\s*(\{\s*".*:\s*)?\[\s*\{)");
  const bool is_first = !std::exchange(has_begun_, true);
  const bool is_bracket = line.size() <= 8 && (line[0] == '{' || line[0] == '[') &&
                          without_indent(line.substr(1)).empty();
  if (!is_bracket && !(is_first && holds_objects.is_in(line))) return false;
  unread_ = line;
  open_.clear();
  in_string_ = false;
  return is_reflowing_ = true;
}

// Moves text to the line. Returns whether the line is complete.
bool JsonLines::take_until_break() {
  std::size_t at = 0;
  bool is_complete = false;
  for (; at < unread_.size() && !is_complete; ++at) {
    const char c = unread_[at];
    if (c == '"') {
      in_string_ = !in_string_;
    } else if (in_string_) {
      if (c == '\\' && at + 1 < unread_.size()) ++at;
    } else if (c == '{' || c == '[') {
      // What comes before a list's first object is a line of its own.
      is_complete =
          (c == '{' && open_.ends_with('[') && line_.size() + at > 2) || open_.size() > depth_limit;
      open_ += c;
    } else if ((c == '}' || c == ']') && !open_.empty()) {
      open_.pop_back();
      is_complete = open_.empty() || (c == '}' && open_.back() == '[');
    } else {
      is_complete = c == ',' && line_.size() + at > line_limit;
    }
  }
  line_ += unread_.substr(0, at);
  unread_.remove_prefix(at);
  return is_complete || line_.size() > LineReader::line_limit;
}

std::optional<std::string_view> JsonLines::reflow() {
  line_.clear();
  // What follows a document on its last line is plain text.
  if (std::exchange(has_ended_, false)) {
    is_reflowing_ = false;
    line_number_ = reader_.line_number();
    return unread_;
  }
  for (;;) {
    if (line_.size() <= 2) line_number_ = reader_.line_number();
    if (take_until_break()) break;
    const std::optional<std::string_view> more = reader_.next();
    unread_ = without_indent(more.value_or(""));
    if (!more || !may_be_json(unread_)) {
      open_.clear();
      break;
    }
  }
  has_ended_ = open_.empty() || open_.size() > depth_limit;
  return line_;
}

}  // namespace scalekeeper::analysis
