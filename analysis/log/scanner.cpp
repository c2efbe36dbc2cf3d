#include "analysis/log/scanner.hpp"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>

#include "analysis/log/number.hpp"
#include "analysis/log/pattern.hpp"

namespace scalekeeper::analysis {
namespace {

// The last HH:MM:SS in the text, with its fraction, as seconds. -1 if there is none.
double time_in(std::string_view text) {
  const auto pair_at = [&](std::size_t i) { return ((text[i] - '0') * 10) + (text[i + 1] - '0'); };
  for (std::size_t i = text.size(); i >= 8; --i) {
    const std::string_view clock = text.substr(i - 8, 8);
    if (clock[2] != ':' || clock[5] != ':' || std::ranges::count_if(clock, is_digit) != 6) continue;
    double seconds = (pair_at(i - 8) * 3600) + (pair_at(i - 5) * 60) + pair_at(i - 2);
    double unit = 1;
    for (std::size_t f = i + 1; f < text.size() && is_digit(text[f]); ++f)
      seconds += (unit /= 10) * (text[f] - '0');
    return seconds;
  }
  return -1;
}

// The 16 of "| 16/174 [01:20<13:49, 5.25s/it]", given the text before the rate's unit.
std::optional<double> bar_position(std::string_view text) {
  text.remove_prefix(text.size() - std::min<std::size_t>(text.size(), 80));
  const std::size_t slash = text.rfind('/', text.rfind(" ["));
  if (slash == std::string_view::npos) return std::nullopt;
  std::size_t start = slash;
  while (start > 0 && is_digit(text[start - 1])) --start;
  std::uint32_t position = 0;
  if (std::from_chars(&text[start], &text[slash], position).ec != std::errc()) return std::nullopt;
  return position;
}

// Gathers a line's fields into one record, or several if lines were glued together.
class LineEvents {
 public:
  LineEvents(std::string_view line, std::uint64_t number, std::vector<Event>& events)
      : line_(line), number_(number), events_(events) {}

  void add(const Matcher::Match& match, Event& found) {
    const Meaning meaning = match.format->meaning;
    if (meaning == Meaning::evaluation) {
      evaluating_ = true;
    } else if (meaning == Meaning::bar) {
      if (const auto position = bar_position(line_.substr(0, match.begin)))
        record_.set(Field::bar, *position);
    } else if (meaning <= Meaning::filtered_loss) {
      add_figures(match, found);
    } else {
      if (record_.has(Field::rank) && !found.has(Field::rank))
        found.set(Field::rank, record_[Field::rank]);
      flush();
      found.meaning = meaning;
      found.cause = match.format->cause;
      found.time = found.is_skip() ? time_in(line_.substr(last_end_, match.begin - last_end_)) : -1;
      last_end_ = match.end;
      emit(found);
    }
  }

  void flush() {
    if (evaluating_) record_.present &= ~Event::mask(Field::bar);
    if ((record_.present & ~(Event::mask(Field::rank) | Event::mask(Field::epoch))) != 0)
      emit(record_);
    record_.present = 0;
    record_.meaning = Meaning::figures;
    leader_ = nullptr;
  }

 private:
  void add_figures(const Matcher::Match& match, const Event& found) {
    const Format& format = *match.format;
    if (evaluating_) return;
    if (found.has(Field::step)) {
      if (leader_ != nullptr && leader_ == &format) flush();
      if (leader_ == nullptr) leader_ = &format;
    }
    // The first of each stands, as later ones are running means or parts. A bad loss always does.
    if (found.has(Field::loss) &&
        (!record_.has(Field::loss) || !std::isfinite(found[Field::loss]))) {
      record_.meaning = format.meaning;
      record_.shape = shape_of(match);
      record_.set(Field::loss, found[Field::loss]);
    }
    for (std::uint32_t fresh = found.present & ~record_.present; fresh != 0; fresh &= fresh - 1) {
      const auto field = static_cast<Field>(std::countr_zero(fresh));
      record_.set(field, found[field]);
    }
  }

  // The format, and the word before it: "best loss" is another figure than "lm loss".
  [[nodiscard]] std::uint64_t shape_of(const Matcher::Match& match) const {
    std::uint64_t shape = match.format - formats.data() + 1;
    for (std::size_t i = match.begin; i > 1 && is_letter(line_[i - 2]); --i)
      shape = (shape * 31) + line_[i - 2];
    return shape;
  }

  void emit(Event& event) {
    const std::string_view label = label_of(line_);
    event.line = number_;
    event.source = (label.empty() ? 0 : std::hash<std::string_view>()(label)) +
                   static_cast<std::uint64_t>(event.get(Field::rank).value_or(-1) + 1);
    events_.push_back(event);
  }

  std::string_view line_;
  std::uint64_t number_;
  std::vector<Event>& events_;
  Event record_;
  const Format* leader_ = nullptr;  // The format that gave the record its step.
  std::size_t last_end_ = 0;
  bool evaluating_ = false;
};

}  // namespace

std::string_view label_of(std::string_view line) {
  const std::size_t start = std::min(line.find_first_not_of(' '), line.size());
  bool digit = false;
  for (std::size_t i = start; i < std::min(line.size(), start + 40) && line[i] != ' '; ++i) {
    if (line[i] == ':') {
      const bool in_a_time =
          i + 1 < line.size() && is_digit(line[i + 1]) && i > 0 && is_digit(line[i - 1]);
      return digit && !in_a_time && line[start] != '"' ? line.substr(0, i + 1) : "";
    }
    digit = digit || is_digit(line[i]);
  }
  return "";
}

std::string_view plain(std::string_view line, std::string& storage) {
  constexpr char hard_space = '\xa0';  // Alone in Latin-1, and after 0xc2 in UTF-8.
  if (line.find('\x1b') == std::string_view::npos &&
      line.find(hard_space) == std::string_view::npos)
    return line;
  storage.clear();
  for (std::size_t i = 0; i < line.size(); ++i) {
    if (line[i] != '\x1b') {
      storage += line[i] == hard_space ? ' ' : line[i];
      if (line.substr(i).starts_with("\xc2\xa0")) storage.pop_back();
    } else if (i + 1 < line.size() && line[i + 1] == '[') {
      for (i += 2; i < line.size() && line[i] >= ' ' && line[i] <= '?';) ++i;
    }
  }
  return storage;
}

void scan(std::string_view line, std::uint64_t number, std::vector<Event>& events) {
  static const Matcher matcher;
  Event found;
  Matcher::Match match = matcher.find(line, 0, found);
  if (match.format == nullptr) return;
  LineEvents of_line(line, number, events);
  for (; match.format != nullptr; match = matcher.find(line, match.end, found)) {
    of_line.add(match, found);
    if (match.format->meaning == Meaning::config) return;
  }
  of_line.flush();
}

}  // namespace scalekeeper::analysis
