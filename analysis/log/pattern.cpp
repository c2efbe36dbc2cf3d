#include "analysis/log/pattern.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>

namespace scalekeeper::analysis {
namespace {

constexpr char folded(char c) { return static_cast<char>(c | 0x20); }  // Letters to lower case.
constexpr bool is_letter(char c) { return folded(c) >= 'a' && folded(c) <= 'z'; }
constexpr bool is_digit(char c) { return c >= '0' && c <= '9'; }
constexpr bool is_blank(char c) { return c == ' ' || c == '\t'; }
constexpr bool is_quote(char c) { return c == '"' || c == '\''; }

std::uint32_t head_at(const char* text) {
  std::uint32_t head = 0;
  std::memcpy(&head, text, sizeof head);
  return head | 0x20202020;
}

std::uint32_t slot_of(std::uint32_t head) { return (head * 0x9e3779b1) >> 18; }

const char* after_text(std::string_view text, const char* at, const char* end) {
  if (static_cast<std::size_t>(end - at) < text.size()) return nullptr;
  for (const char wanted : text) {
    if (folded(*at++) != folded(wanted)) return nullptr;
  }
  return at;
}

const char* after_separator(char kind, const char* at, const char* end) {
  for (; at < end; ++at) {
    const char c = *at;
    if (is_blank(c)) continue;
    if (kind == ',' && (is_quote(c) || c == ',' || c == '|')) continue;
    const bool in_dots = c == '.' && (at + 1 == end || !is_digit(at[1]));
    if (kind != '=' || !(is_quote(c) || c == ':' || c == '=' || in_dots)) break;
  }
  return at;
}

const char* after_number(const char* at, const char* end, double& value) {
  if (at < end && *at == '+') ++at;
  if (at == end) return nullptr;
  const char* stop = nullptr;
  if (folded(*at) == 't' || folded(*at) == 'f') {
    value = folded(*at) == 't' ? 1 : 0;
    stop = after_text(value == 1 ? "true" : "false", at, end);
  } else if (const auto [after, error] = std::from_chars(at, end, value); error == std::errc()) {
    stop = after;
  }
  // "inf" in "info" is no number, though "4.0" in "4.0Gradient" is one.
  if (stop == nullptr || (stop < end && is_letter(*stop) && is_letter(stop[-1]))) return nullptr;
  return stop;
}

bool is_plausible(Field field, double value) {
  if (field == Field::loss || field == Field::norm) return true;
  if (field == Field::scale || field == Field::from || field == Field::floor) return value >= 0;
  return value >= 0 && value <= 1e12 && value == std::floor(value);
}

// "eval_loss" and "aux/loss" are other things than "loss".
bool continues_a_word(std::string_view line, std::size_t at) {
  return at > 0 && is_letter(line[at]) &&
         (is_letter(line[at - 1]) || line[at - 1] == '_' || line[at - 1] == '/');
}

}  // namespace

Matcher::Matcher() {
  for (const Format& format : formats) {
    Pattern pattern{&format, head_at(format.pattern.data()), {}};
    for (std::string_view rest = format.pattern.substr(4); !rest.empty();) {
      std::size_t size = 1;
      if (rest[0] == '{') {
        size = rest.find('}') + 1;
        const auto* name = std::ranges::find(field_names, rest.substr(1, size - 2));
        pattern.tokens.push_back({'{', static_cast<Field>(name - field_names.begin()), {}});
      } else if (rest[0] == ' ' || rest[0] == '=' || rest[0] == ',') {
        pattern.tokens.push_back({rest[0], Field::unused, {}});
      } else {
        size = std::min(rest.find_first_of("{ =,"), rest.size());
        pattern.tokens.push_back(
            {'a', Field::unused, rest[0] == '~' ? "{" : std::string(rest.substr(0, size))});
      }
      rest.remove_prefix(size);
    }
    std::uint8_t& bucket = bucket_of_[slot_of(pattern.head)];
    if (bucket == 0) {
      bucket = static_cast<std::uint8_t>(buckets_.size());
      buckets_.emplace_back();
    }
    buckets_[bucket].push_back(pattern);
  }
}

const char* Matcher::match(const Pattern& pattern, const char* at, const char* end,
                           Event& captures) {
  captures.present = 0;
  for (const Token& token : pattern.tokens) {
    if (token.kind == 'a') {
      at = after_text(token.text, at, end);
    } else if (token.kind != '{') {
      at = after_separator(token.kind, at, end);
    } else {
      double value = 0;
      at = after_number(at, end, value);
      if (!is_plausible(token.field, value)) return nullptr;
      captures.set(token.field, value);
    }
    if (at == nullptr) break;
  }
  return at;
}

Matcher::Match Matcher::find(std::string_view line, std::size_t from, Event& captures) const {
  for (std::size_t at = from; at + 4 <= line.size(); ++at) {
    const std::uint32_t head = head_at(&line[at]);
    const std::uint8_t bucket = bucket_of_[slot_of(head)];
    if (bucket == 0 || continues_a_word(line, at)) [[likely]] {
      continue;
    }
    for (const Pattern& pattern : buckets_[bucket]) {
      if (pattern.head != head) continue;
      if (const char* end =
              match(pattern, line.data() + at + 4, line.data() + line.size(), captures)) {
        return {pattern.format, at, static_cast<std::size_t>(end - line.data())};
      }
    }
  }
  return {nullptr, line.size(), line.size()};
}

}  // namespace scalekeeper::analysis
