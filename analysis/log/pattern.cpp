#include "analysis/log/pattern.hpp"

#include <algorithm>
#include <utility>

#include "analysis/log/number.hpp"

namespace scalekeeper::analysis {
namespace {

constexpr bool is_blank(char c) { return c == ' ' || c == '\t'; }
constexpr bool is_quote(char c) { return c == '"' || c == '\''; }

std::uint32_t head_at(const char* text) {
  std::uint32_t head = 0;
  std::memcpy(&head, text, sizeof head);
  return head | 0x20202020;
}

std::uint32_t slot_of(std::uint32_t head) { return (head * 0x9e3779b1) >> 18; }

[[gnu::always_inline]] inline const char* after_text(std::string_view text, const char* at,
                                                     const char* end) {
  if (static_cast<std::size_t>(end - at) < text.size() || folded(*at) != folded(text[0]))
    return nullptr;
  int differs = 0;
  for (std::size_t i = 1; i < text.size(); ++i) differs |= folded(at[i]) ^ folded(text[i]);
  return differs == 0 ? at + text.size() : nullptr;
}

template <char Kind>
const char* after_separator(const char* at, const char* end) {
  for (; at < end; ++at) {
    const char c = *at;
    if (is_blank(c)) continue;
    if (Kind == ',' && (is_quote(c) || c == ',' || c == '|')) continue;
    const bool in_dots = c == '.' && (at + 1 == end || !is_digit(at[1]));
    if (Kind != '=' || !(is_quote(c) || c == ':' || c == '=' || in_dots)) break;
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
  } else if (!is_letter(*at) || folded(*at) == 'n' || folded(*at) == 'i') {
    stop = read_number(at, end, value);
  }
  // "inf" in "info" is no number, though "4.0" in "4.0Gradient" is one.
  if (stop == nullptr || (stop < end && is_letter(*stop) && is_letter(stop[-1]))) return nullptr;
  return stop;
}

bool is_plausible(Field field, double value) {
  if (field == Field::loss || field == Field::norm) return true;
  if (field == Field::scale || field == Field::from || field == Field::floor) return value >= 0;
  return value >= 0 && value <= 1e12 &&
         value == static_cast<double>(static_cast<std::int64_t>(value));
}

// "eval_loss" and "aux/loss" are other things than "loss".
bool continues_a_word(std::string_view line, std::size_t at) {
  return at > 0 && is_letter(line[at]) &&
         (is_letter(line[at - 1]) || line[at - 1] == '_' || line[at - 1] == '/');
}

// Matches a row's pattern from its character `From` on. It unrolls into straight-line code.
template <std::size_t Row, std::size_t From>
const char* match_rest(const char* at, [[maybe_unused]] const char* end,
                       [[maybe_unused]] Event& captures) {
  constexpr std::string_view rest = formats[Row].pattern.substr(From);
  if constexpr (rest.empty()) {
    return at;
  } else if constexpr (rest[0] == '{') {
    constexpr std::size_t close = rest.find('}');
    constexpr auto field = static_cast<Field>(
        std::ranges::find(field_names, rest.substr(1, close - 1)) - field_names.begin());
    static_assert(field <= Field::unused, "a pattern names a field that does not exist");
    double value = 0;
    at = after_number(at, end, value);
    if (at == nullptr || !is_plausible(field, value)) return nullptr;
    captures.set(field, value);
    return match_rest<Row, From + close + 1>(at, end, captures);
  } else if constexpr (rest[0] == ' ' || rest[0] == '=' || rest[0] == ',') {
    return match_rest<Row, From + 1>(after_separator<rest[0]>(at, end), end, captures);
  } else {
    constexpr std::string_view text =
        rest[0] == '~' ? "{" : rest.substr(0, rest.find_first_of("{ =,"));
    at = after_text(text, at, end);
    return at != nullptr ? match_rest<Row, From + text.size()>(at, end, captures) : nullptr;
  }
}

}  // namespace

Matcher::Matcher() {
  const auto add = [&](const Format& format, auto* match) {
    const std::uint32_t head = head_at(&format.pattern.front());
    std::uint8_t& bucket = bucket_of_[slot_of(head)];
    if (bucket == 0) {
      bucket = static_cast<std::uint8_t>(buckets_.size());
      buckets_.emplace_back();
    }
    buckets_[bucket].push_back({&format, head, match});
  };
  [&]<std::size_t... Rows>(std::index_sequence<Rows...>) {
    (add(formats[Rows], match_rest<Rows, sizeof(std::uint32_t)>), ...);
  }(std::make_index_sequence<formats.size()>());
}

Matcher::Match Matcher::find(std::string_view line, std::size_t from, Event& captures) const {
  for (std::size_t at = from; at + 4 <= line.size(); ++at) {
    const std::uint32_t head = head_at(&line[at]);
    const std::uint8_t bucket = bucket_of_[slot_of(head)];
    if (bucket == 0) [[likely]] {
      continue;
    }
    if (continues_a_word(line, at)) continue;
    for (const Pattern& pattern : buckets_[bucket]) {
      if (pattern.head != head) continue;
      captures.present = 0;
      if (const char* end =
              pattern.match(line.data() + at + 4, line.data() + line.size(), captures)) {
        return {pattern.format, at, static_cast<std::size_t>(end - line.data())};
      }
    }
  }
  return {nullptr, line.size(), line.size()};
}

}  // namespace scalekeeper::analysis
