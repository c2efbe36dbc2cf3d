#include "analysis/text_reader.hpp"

#include <algorithm>

#include "analysis/text.hpp"

namespace scalekeeper::analysis {
namespace {

// Only ASCII means anything to the readers, so every other code unit becomes a question mark.
void narrow_utf16(std::string& text, std::size_t from, std::size_t low) {
  std::size_t size = from;
  for (std::size_t at = from; at + 1 < text.size(); at += 2) {
    const char unit = text[at + low];
    text[size++] = text[at + 1 - low] == 0 && ((unit & 0x80) == 0 || unit == '\xa0') ? unit : '?';
  }
  text.resize(size);
}

}  // namespace

void TextReader::inspect_start(std::string& text) {
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    utf16_low_byte_ = text[0] == '\xff' ? 0 : 1;
    narrow_utf16(text.erase(0, 2), 0, *utf16_low_byte_);
  } else if (text.starts_with("\xef\xbb\xbf")) {
    text.erase(0, 3);
  }
  // Logs hold backspaces, escapes and the odd run of NUL. Compressed data is one tenth controls.
  const auto is_control = [](unsigned char c) {
    return c > 0 && c < 32 && (c < 7 || c > 13) && c != 27;
  };
  const std::size_t controls = std::ranges::count_if(text, is_control);
  const std::size_t nuls = std::ranges::count(text, '\0');
  if ((controls > 4 && controls > text.size() / 32) || nuls > text.size() * 2 / 5) {
    throw InputError(
        "it is a binary file, not text; unpack it if it is compressed, or save it as UTF-8");
  }
}

bool TextReader::append_to(std::string& text) {
  const std::size_t before = text.size();
  text.resize(before + block_bytes);
  in_.read(&text[before], block_bytes);
  if (in_.bad()) throw InputError("it cannot be read");
  const auto size = static_cast<std::size_t>(in_.gcount());
  text.resize(before + size);
  if (utf16_low_byte_) narrow_utf16(text, before, *utf16_low_byte_);
  if (bytes_read_ == 0) inspect_start(text);
  bytes_read_ += size;
  return size > 0;
}

void refuse_long_line(std::uint64_t number) {
  throw InputError(fmt::format("line {} is longer than the limit of 1 MiB", number));
}

}  // namespace scalekeeper::analysis
