#include "analysis/log/scanner.hpp"

#include <algorithm>
#include <bit>
#include <charconv>
#include <utility>

namespace scalekeeper::analysis {
namespace {

constexpr std::size_t config_limit = std::size_t{1} << 16;

bool is_digit(char c) { return c >= '0' && c <= '9'; }

// A launcher's label, such as "3:", "[rank3]:", "node07:" or "[1,3]<stdout>:", with its colon.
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
      add_figures(*match.format, found);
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
    if ((record_.present & ~Event::mask(Field::rank)) != 0) emit(record_);
    record_.present = 0;
    record_.meaning = Meaning::figures;
    leader_ = nullptr;
  }

 private:
  void add_figures(const Format& format, const Event& found) {
    if (evaluating_) return;
    if (&format == leader_ && found.has(Field::step)) flush();
    if (leader_ == nullptr && found.has(Field::step)) leader_ = &format;
    // The first of each stands: later ones are running means, or parts of the loss.
    if (found.has(Field::loss) && !record_.has(Field::loss)) record_.meaning = format.meaning;
    for (std::uint32_t fresh = found.present & ~record_.present; fresh != 0; fresh &= fresh - 1) {
      const auto field = static_cast<Field>(std::countr_zero(fresh));
      record_.set(field, found[field]);
    }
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

std::string_view Scanner::without_escapes(std::string_view line) {
  if (line.find('\x1b') == std::string_view::npos) return line;
  plain_.clear();
  for (std::size_t i = 0; i < line.size(); ++i) {
    if (line[i] != '\x1b') {
      plain_ += line[i];
    } else if (i + 1 < line.size() && line[i + 1] == '[') {
      for (i += 2; i < line.size() && line[i] >= ' ' && line[i] <= '?';) ++i;
    }
  }
  return plain_;
}

void Scanner::scan(std::string_view line, std::uint64_t number, std::vector<Event>& events) {
  line = without_escapes(line);
  if (config_depth_ > 0) gather_config(line.substr(label_of(line).size()));
  Event found;
  Matcher::Match match = matcher_.find(line, 0, found);
  if (match.format == nullptr) return;
  LineEvents of_line(line, number, events);
  for (; match.format != nullptr; match = matcher_.find(line, match.end, found)) {
    if (match.format->meaning == Meaning::config) {
      config_.clear();
      config_depth_ = 0;
      gather_config(line.substr(match.end - 1));
      break;
    }
    of_line.add(match, found);
  }
  of_line.flush();
}

void Scanner::gather_config(std::string_view text) {
  for (const char c : text) {
    config_ += c;
    config_depth_ += c == '{' ? 1 : c == '}' ? -1 : 0;
    if (config_depth_ == 0) return;
  }
  config_ += '\n';
  if (config_.size() <= config_limit) return;
  config_.clear();
  config_depth_ = 0;
}

std::optional<std::string> Scanner::take_config() {
  if (config_depth_ > 0 || config_.empty()) return std::nullopt;
  return std::exchange(config_, {});
}

}  // namespace scalekeeper::analysis
