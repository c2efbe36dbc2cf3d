#include "analysis/line_reader.hpp"

#include <algorithm>
#include <utility>

#include "analysis/text.hpp"

namespace scalekeeper::analysis {

std::optional<std::string_view> LineReader::next() {
  std::size_t size = line_size(std::string_view(text_).substr(begin_));
  // The character after a CR must be known too.
  for (bool more = true; more && begin_ + size + 1 >= text_.size() && size <= line_limit;) {
    more = reader_.append_to(text_.erase(0, std::exchange(begin_, 0)));
    size = line_size(text_);
  }
  if (begin_ == text_.size()) return std::nullopt;
  ++line_number_;
  if (size > line_limit) refuse_long_line(line_number_);
  const std::string_view rest = std::string_view(text_).substr(begin_);
  begin_ += std::min(size + (rest.substr(size).starts_with("\r\n") ? 2 : 1), rest.size());
  return rest.substr(0, size);
}

}  // namespace scalekeeper::analysis
