#include "analysis/log/pairs.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "analysis/log/number.hpp"
#include "analysis/log/regex.hpp"

namespace scalekeeper::analysis {
namespace {

using Kind = Value::Kind;

constexpr int names_in_a_key = 3;
constexpr std::size_t longest_key = 120;

bool is_one_of(char c, std::string_view all) { return std::ranges::find(all, c) != all.end(); }

// Moves `at` past `piece`, if that comes next.
bool take(std::string_view text, std::size_t& at, std::string_view piece) {
  if (!text.substr(at).starts_with(piece)) return false;
  at += piece.size();
  return true;
}

// The text between a key and its value.
struct Separator {
  std::size_t begin = 0;
  bool is_marked = false;     // By a colon, an equals sign or the like, and not by blanks alone.
  bool has_verb = false;      // As in "the loss is NaN".
  bool is_a_setting = false;  // By a row of dots.
};

Separator separator_before(std::string_view text) {
  static constexpr auto wrappers = std::to_array<std::string_view>(
      {"tensor(", "array(", "np.float0(", " is ", " was ", "- ", "->", "=>", "\xef\xbc\x9a"});
  Separator found;
  for (int step = 0; !text.empty() && step < 200; ++step) {
    const auto* wrapper =
        std::ranges::find_if(wrappers, [&](std::string_view each) { return text.ends_with(each); });
    const char last = text.back();
    if (wrapper != wrappers.end()) {
      found.has_verb = found.has_verb || wrapper->front() == ' ';
      text.remove_suffix(wrapper->size() - (wrapper->front() == ' ' ? 1 : 0));
    } else if (last == '.' && (found.is_a_setting || text.ends_with(".."))) {
      found.is_a_setting = true;
      text.remove_suffix(1);
    } else if (is_one_of(last, " \t\"'[(:=|")) {
      found.is_marked = found.is_marked || is_one_of(last, ":=|");
      text.remove_suffix(1);
    } else {
      break;
    }
  }
  found.begin = text.size();
  return found;
}

// Such a name says nothing about the key after it.
bool is_a_file(std::string_view name) { return name.find('.') < name.size() - 1; }

// Where the key that ends the text begins, and where its last name does.
std::pair<std::size_t, std::size_t> key_before(std::string_view text) {
  std::size_t at = text.size();
  // A remark in brackets belongs to the name before it, as in "loss (avg)".
  if (text.ends_with(')') && text.rfind('(') != std::string_view::npos) {
    at = text.rfind('(');
    if (text.substr(0, at).ends_with(' ')) --at;
  }
  std::size_t begin = text.size();
  std::size_t last_name = begin;
  for (int names = 0; names < names_in_a_key; ++names) {
    const std::size_t end = at;
    while (at > 0 && is_in_name(text[at - 1])) --at;
    const std::string_view name = text.substr(at, end - at);
    if (std::ranges::none_of(name, is_letter) || (names > 0 && is_a_file(name))) break;
    begin = at;
    if (names == 0) last_name = at;
    if (!text.substr(0, at).ends_with(' ')) break;
    --at;
  }
  return {begin, last_name};
}

// A norm for each group of parameters: the text ends as in "grad_norm={'".
bool follows_a_norm(std::string_view text) {
  static const Regex opening(R"(grad_?norms?["']?[:= ]+\{["']?$)");
  return text.find('{') != std::string_view::npos && opening.is_in(text);
}

// The unit in "0.0s/it" is no part of the next key.
std::size_t after_unit(std::string_view text, std::size_t at) {
  if (at < text.size() && text[at] == '-') return at + 1;
  while (at < text.size() && is_in_name(text[at])) ++at;
  return at;
}

// "loss after 0 batches" and "loss improved by 0" give no loss, and "skipped step 0" no count.
bool needs_a_mark(const Pair& pair) {
  if (pair.role.field == Field::trouble) return true;
  const std::size_t noun = pair.key.rfind("loss");
  return pair.role.field == Field::loss && noun != std::string::npos &&
         pair.key.find(' ', noun) != std::string::npos && !pair.key.ends_with("loss value") &&
         !pair.key.ends_with("loss avg");
}

// In "loss at step 0: 0.0", the loss's key is that of the counter before it.
bool is_loss_after_counter(std::string_view key) {
  static constexpr std::array links{"loss at ", "loss after ", "loss for ",
                                    "loss in ", "loss of ",    "loss on "};
  return std::ranges::any_of(links, [&](const char* link) { return key.starts_with(link); });
}

}  // namespace

bool is_in_name(char c) { return is_letter(c) || c == '0' || is_one_of(c, "_/.-@"); }

std::optional<Value> value_at(std::string_view text, std::size_t at) {
  static constexpr std::array<std::pair<std::string_view, Kind>, 12> words{{{"nan", Kind::nan},
                                                                            {".nan", Kind::nan},
                                                                            {"0.#qnan", Kind::nan},
                                                                            {"0.#ind", Kind::nan},
                                                                            {"0.#inf", Kind::inf},
                                                                            {"infinity", Kind::inf},
                                                                            {"inf", Kind::inf},
                                                                            {"true", Kind::yes},
                                                                            {"false", Kind::no},
                                                                            {"null", Kind::null},
                                                                            {"n/a", Kind::null},
                                                                            {"none", Kind::null}}};
  const std::size_t begin = at;
  if (!take(text, at, "-")) take(text, at, "+");
  if (at == text.size() || !is_one_of(text[at], "0.nitf")) return std::nullopt;
  for (const auto& [spelling, kind] : words) {
    if (spelling[0] != text[at] || !take(text, at, spelling)) continue;
    // Some trainers pad a NaN to the width of a number: "nanxxx", "nan.0".
    while (take(text, at, "x") || take(text, at, ".0") || take(text, at, "0")) continue;
    if (at < text.size() && (is_letter(text[at]) || text[at] == '_')) return std::nullopt;
    return Value{kind, begin, at};
  }
  const bool whole = take(text, at, "0");
  if (!take(text, at, ".0") && !whole) return std::nullopt;
  if (!take(text, at, "e-0") && !take(text, at, "e+0")) take(text, at, "e0");
  // It begins a name, as in "0_default".
  if (at == begin + 1 && text.substr(at).starts_with('_')) return std::nullopt;
  return Value{Kind::number, begin, at};
}

std::vector<Pair> find_pairs(std::string_view outline, std::string_view lower) {
  std::vector<Pair> pairs;
  std::size_t free_from = 0;  // The text before this belongs to earlier values.
  for (std::size_t at = 1; at < lower.size(); ++at) {
    if (is_in_name(lower[at - 1]) && at != free_from) continue;
    const std::optional<Value> value = value_at(lower, at);
    if (!value) continue;
    const std::size_t from = std::max(free_from, at - std::min(at, 2 * longest_key));
    const Separator separator = separator_before(lower.substr(from, at - from));
    const auto [begin, last_name] = key_before(lower.substr(from, separator.begin));
    Pair pair{normal_key(outline.substr(from + begin, separator.begin - begin)),
              {},
              from + last_name,
              *value};
    if (!pair.key.empty()) pair.role = role_of(pair.key);

    if (pair.role.kind == Role::Kind::unknown && follows_a_norm(lower.substr(from, begin)))
      pair = {"grad.norm", role_of("grad.norm"), from + begin, *value};

    if (is_loss_after_counter(pair.key)) {
      pair.role = role_of(pair.key.substr(pair.key.rfind(' ') + 1));
    } else if (pair.key.empty() && !pairs.empty() && is_loss_after_counter(pairs.back().key)) {
      pair.key = "loss";
      pair.role = role_of(pair.key);
    } else if (pair.role.kind == Role::Kind::figure &&
               (separator.is_a_setting ? pair.role.field != Field::floor
                                       : needs_a_mark(pair) && !separator.is_marked)) {
      pair.role = {};
    }
    const std::string_view after = lower.substr(value->end);
    // A time, a date, a version or a percentage.
    const bool is_no_figure = after.starts_with(":0:") || after.starts_with("-0-") ||
                              after.starts_with(".0") || after.starts_with("%");
    // "loss.py:12" is a place in the source, and so is "model.loss:12" in a logger's prefix.
    const std::string_view name = lower.substr(pair.begin, from + separator.begin - pair.begin);
    const bool is_a_place = name.ends_with(".py") ||
                            (is_a_file(name) && lower.substr(at - 1, value->end - at + 1) == ":0");
    const bool is_a_change =
        pair.role.field == Field::scale && (after.starts_with(" to ") || after.starts_with(" ->"));
    const bool is_a_sentence =
        value->is_bad() && separator.has_verb && pair.role.kind != Role::Kind::evaluation;
    if ((value->kind == Kind::number && (is_no_figure || is_a_place)) || is_a_change ||
        is_a_sentence)
      pair.role = {};
    // A word with no key may begin one, as in "nan count: 0".
    const bool is_plain_word = value->kind != Kind::number && !separator.is_marked &&
                               pair.role.kind == Role::Kind::unknown;
    if (is_plain_word) continue;
    // A running mean in brackets belongs to the norm before it. One skip makes it NaN.
    if (pair.role.field == Field::norm &&
        (after.starts_with(" (nan)") || after.starts_with(" (inf)")))
      pair.value.end += std::string_view(" (nan)").size();
    // The word for the trouble in "nan count: 0" is understood too.
    if (pair.role.gives(Field::trouble) && begin < last_name && !speaks_of_trouble(name))
      pair.begin = from + key_before(lower.substr(from, last_name - 1)).second;
    free_from = after_unit(lower, pair.value.end);
    at = free_from - 1;
    if (!pair.key.empty()) pairs.push_back(std::move(pair));
  }
  return pairs;
}

}  // namespace scalekeeper::analysis
