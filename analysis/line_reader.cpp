#include "analysis/line_reader.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "analysis/text.hpp"

namespace scalekeeper::analysis {
namespace {

constexpr std::size_t block_bytes = std::size_t{1} << 18;

// Only ASCII means anything to the readers, so every other code unit becomes a question mark.
std::size_t narrow_utf16(char* text, std::size_t size, std::size_t low) {
  for (std::size_t i = 0; i < size / 2; ++i) {
    const char unit = text[(2 * i) + low];
    text[i] = text[(2 * i) + 1 - low] == 0 && ((unit & 0x80) == 0 || unit == '\xa0') ? unit : '?';
  }
  return size / 2;
}

}  // namespace

LineReader::LineReader(std::istream& in, std::optional<char> break_after)
    : in_(in), break_after_(break_after), buffer_(block_bytes) {}

std::size_t LineReader::find(char wanted, std::size_t from) const {
  return std::min(std::string_view(buffer_.data(), end_).find(wanted, from), end_);
}

void LineReader::inspect_start() {
  const std::string_view start(buffer_.data(), end_);
  if (start.starts_with("\xef\xbb\xbf")) begin_ = 3;
  if (start.starts_with("\xff\xfe") || start.starts_with("\xfe\xff")) {
    utf16_low_byte_ = start[0] == '\xff' ? 0 : 1;
    end_ = narrow_utf16(buffer_.data(), end_, *utf16_low_byte_);
    begin_ = 1;
  }
  // Logs hold backspaces, escapes and the odd run of NUL. Compressed data is one tenth controls.
  const auto is_control = [](unsigned char c) {
    return c > 0 && c < 32 && (c < 7 || c > 13) && c != 27;
  };
  const auto text = std::string_view(buffer_.data(), end_);
  const std::size_t controls = std::ranges::count_if(text, is_control);
  const std::size_t nuls = std::ranges::count(text, '\0');
  if ((controls > 4 && controls > end_ / 32) || nuls > end_ * 2 / 5) {
    throw InputError(
        "it is a binary file, not text; unpack it if it is compressed, or save it as UTF-8");
  }
}

bool LineReader::refill() {
  std::memmove(buffer_.data(), buffer_.data() + begin_, end_ - begin_);
  end_ -= std::exchange(begin_, 0);
  buffer_.resize(std::max(buffer_.size(), end_ + block_bytes));
  in_.read(&buffer_[end_], block_bytes);
  if (in_.bad()) throw InputError("it cannot be read");
  const auto size = static_cast<std::size_t>(in_.gcount());
  end_ += utf16_low_byte_ ? narrow_utf16(&buffer_[end_], size, *utf16_low_byte_) : size;
  if (bytes_read_ == 0) inspect_start();
  bytes_read_ += size;
  next_lf_ = find('\n', begin_);
  next_cr_ = find('\r', begin_);
  has_lf_ = has_lf_ || next_lf_ < end_;
  return size > 0;
}

std::string_view LineReader::take_piece() {
  if (std::exchange(on_new_line_, false)) ++line_number_;
  const std::string_view text(&buffer_[begin_], line_limit);
  const std::size_t last = break_after_ ? text.rfind(*break_after_) : std::string_view::npos;
  if (last == std::string_view::npos)
    throw InputError(fmt::format("line {} is longer than the limit of 1 MiB", line_number_));
  after_cr_ = false;
  begin_ += last + 1;
  return text.substr(0, last + 1);
}

std::optional<std::string_view> LineReader::next() {
  for (;;) {
    const std::size_t stop = std::min(next_lf_, next_cr_);
    if (stop - begin_ > line_limit) return take_piece();
    if (stop == end_ && refill()) continue;
    if (begin_ == end_) return std::nullopt;

    const std::size_t finish = std::min(next_lf_, next_cr_);  // The refill may have moved the text.
    const std::string_view line(&buffer_[begin_], finish - begin_);
    const bool by_cr = next_cr_ < next_lf_;
    const bool rest_of_crlf = std::exchange(after_cr_, by_cr) && !by_cr && line.empty();
    begin_ = std::min(finish + 1, end_);
    (by_cr ? next_cr_ : next_lf_) = find(by_cr ? '\r' : '\n', begin_);
    if (on_new_line_ && !rest_of_crlf) ++line_number_;
    on_new_line_ = !by_cr || !has_lf_;
    if (!rest_of_crlf) return line;
  }
}

}  // namespace scalekeeper::analysis
