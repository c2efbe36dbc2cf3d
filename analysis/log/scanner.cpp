#include "analysis/log/scanner.hpp"

#include <algorithm>
#include <cmath>
#include <functional>

#include "analysis/log/number.hpp"

namespace scalekeeper::analysis {
namespace {

constexpr char escape = '\x1b';
constexpr char hard_space = '\xa0';  // Alone in Latin-1, and after 0xc2 in UTF-8.

// Layouts are forgotten when their outlines, and an allowance for each, come to this much.
constexpr std::size_t memory_limit = std::size_t{8} << 20;
constexpr std::size_t memory_of_a_layout = 512;

// The HH:MM:SS that begins the text, with its fraction, as seconds. -1 if it is something else.
double time_at(std::string_view text) {
  if (text.size() < 8 || text[2] != ':' || text[5] != ':' || !is_digit(text[7])) return -1;
  const auto pair_at = [&](std::size_t i) { return ((text[i] - '0') * 10) + (text[i + 1] - '0'); };
  double seconds = (pair_at(0) * 3600) + (pair_at(3) * 60) + pair_at(6);
  double unit = 1;
  for (std::size_t i = 9; i < text.size() && is_digit(text[i]); ++i)
    seconds += (unit *= 0.1) * (text[i] - '0');
  return seconds;
}

// In a counter a comma parts thousands. In any other number it is the decimal point, unless the
// number has a point too.
bool read_with_commas(std::string_view text, Field field, double& value) {
  text = text.substr(0, text.find_first_not_of("0123456789,.eE+-"));
  const bool of_thousands =
      field == Field::tick || field == Field::step || text.find('.') != std::string_view::npos;
  std::string number;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (text[i] != ',') {
      number += text[i];
    } else if (!of_thousands) {
      number += '.';
    } else if (std::min(text.find_first_not_of("0123456789", i + 1), text.size()) != i + 4) {
      break;
    }
  }
  return read_number(number.data(), number.data() + number.size(), value);
}

bool is_plausible(Field field, double value) {
  switch (field) {
    case Field::loss:
    case Field::norm:
    case Field::log_scale:
    case Field::rate:
    case Field::trouble:
      return true;
    case Field::scale:
    case Field::from:
    case Field::floor:
    case Field::factor:
      return value >= 0 && std::isfinite(value);
    case Field::epoch:
      return value >= 0 && value <= 1e12;
    default:
      return value >= 0 && value <= 1e12 &&
             value == static_cast<double>(static_cast<std::int64_t>(value));
  }
}

}  // namespace

bool is_plain(std::string_view text) {
  return text.find(escape) == std::string_view::npos &&
         text.find(hard_space) == std::string_view::npos;
}

std::size_t make_plain(std::span<char> line) {
  if (is_plain({line.data(), line.size()})) return line.size();
  std::size_t size = 0;
  for (std::size_t i = 0; i < line.size(); ++i) {
    const char next = i + 1 < line.size() ? line[i + 1] : '\0';
    if (line[i] == escape && next == '[') {
      for (i += 2; i < line.size() && line[i] >= ' ' && line[i] <= '?';) ++i;
    } else if (line[i] != escape && (line[i] != '\xc2' || next != hard_space)) {
      line[size++] = line[i] == hard_space ? ' ' : line[i];
    }
  }
  return size;
}

void Scanner::set_tables(const Tables& tables) {
  if (tables == tables_) return;
  tables_ = tables;
  forget_layouts();
}

void Scanner::forget_layouts() {
  layouts_.clear();
  latest_ = nullptr;
  memory_ = 0;
}

Scanner::Known::Known(std::string_view text, const Tables& tables)
    : outline(text), layout(layout_of(text, tables)) {
  if (layout.clauses.empty()) return;
  runs_before.resize(text.size() + 1);
  for (std::size_t at = 0; at < text.size(); ++at)
    runs_before[at + 1] = runs_before[at] + (text[at] == '0' ? 1 : 0);
}

std::size_t Scanner::place_in_line(std::size_t place) const {
  return outliner_.place_in_line(place, latest_->runs_before[place]);
}

const Layout& Scanner::layout_for(std::string_view outline) {
  // Lines come in a fixed order, so the outline is most often the one that followed last time.
  Known* known = latest_ != nullptr ? latest_->next : nullptr;
  if (known == nullptr || known->outline != outline) {
    if (memory_ > memory_limit) forget_layouts();
    auto found = layouts_.find(outline);
    if (found == layouts_.end()) {
      auto made = std::make_unique<Known>(outline, tables_);
      const std::string_view key = made->outline;
      found = layouts_.emplace(key, std::move(made)).first;
      memory_ += (5 * outline.size()) + memory_of_a_layout;
    }
    known = found->second.get();
    if (latest_ != nullptr) latest_->next = known;
  }
  latest_ = known;
  return known->layout;
}

void Scanner::fill(Event& event, const Clause& clause, std::string_view line) const {
  for (const Slot& slot : clause.slots) {
    double value = slot.constant;
    if (slot.at) {
      const char* begin = line.data() + place_in_line(*slot.at);
      const char* end = line.data() + line.size();
      if (*begin == '+') ++begin;
      const bool is_read = slot.has_comma
                               ? read_with_commas({begin, end}, slot.field, value)
                               : read_number(begin, end, value, slot.field > Field::norm);
      // It is past the range of a double.
      if (!is_read) value = INFINITY;
    }
    if (slot.field == Field::trouble && value == 0) continue;
    if (is_plausible(slot.field, value)) event.set(slot.field, value);
  }
  if (event.has(Field::log_scale) && std::abs(event[Field::log_scale]) < 1000)
    event.set(Field::scale, std::exp2(event[Field::log_scale]));
  if (event.has(Field::factor) && event.has(Field::scale))
    event.set(Field::scale, event[Field::scale] * std::min(event[Field::factor], 1.0));
}

void Scanner::scan(std::string_view line, std::uint64_t number, std::vector<Event>& events) {
  const Layout& layout = layout_for(outliner_.outline_of(line));
  for (const Clause& clause : layout.clauses) {
    Event& event = events.emplace_back();
    event.meaning = clause.meaning;
    event.cause = clause.cause;
    event.shape = clause.shape;
    event.line = number;
    fill(event, clause, line);
    if (layout.label_size > 0)
      event.source =
          std::hash<std::string_view>()(line.substr(0, place_in_line(layout.label_size)));
    if (event.has(Field::rank)) event.source += static_cast<std::uint64_t>(event[Field::rank]) + 1;
    if (clause.time_at) event.time = time_at(line.substr(place_in_line(*clause.time_at)));
    if (clause.meaning >= Meaning::note || event.has(Field::trouble)) {
      event.text = line;
    } else if (clause.meaning == Meaning::config) {
      break;
    }
  }
  if (layout.new_tables) set_tables(Tables(*layout.new_tables));
}

}  // namespace scalekeeper::analysis
