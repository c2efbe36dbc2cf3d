#include "analysis/log/scanner.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>

#include "analysis/log/number.hpp"

namespace scalekeeper::analysis {
namespace {

constexpr char escape = '\x1b';
constexpr char hard_space = '\xa0';  // Alone in Latin-1, and after 0xc2 in UTF-8.

// Removes colour codes, except one that the end of the text cuts off.
void remove_colours(std::string& text) {
  std::size_t at = std::min(text.find(escape), text.size());
  std::size_t size = at;
  while (at < text.size()) {
    std::size_t end = at + 1;
    if (text[end] == '[') {
      for (++end; text[end] >= ' ' && text[end] <= '?';) ++end;
      if (end == text.size())
        end = at;
      else if (text[end] >= '@')
        ++end;
    }
    if (end == at + 1 && end == text.size()) end = at;
    at = std::min(text.find(escape, std::max(end, at + 1)), text.size());
    std::memmove(&text[size], &text[end], at - end);
    size += at - end;
  }
  text.resize(size);
}

void replace_hard_spaces(std::string& text) {
  for (std::size_t at = 0; (at = text.find(hard_space, at)) != std::string::npos;) {
    text[at] = ' ';
    // An escape on its own is removed with the colours.
    if (at > 0 && text[at - 1] == '\xc2') text[at - 1] = escape;
  }
}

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

// In a counter or a perplexity a comma parts thousands. In any other number it is the decimal
// point, unless the number has a point too.
double read_with_commas(std::string_view text, const Slot& slot) {
  constexpr std::size_t longest = 400;
  text = text.substr(
      0, std::min(text.substr(0, longest).find_first_not_of("0123456789,.eE+-"), longest));
  const bool of_thousands = slot.field == Field::tick || slot.field == Field::step ||
                            slot.is_exponential || text.find('.') != std::string_view::npos;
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
  return read_any_number(number.data(), number.data() + number.size());
}

bool must_be_exact(Field field) {
  return field > Field::norm && field != Field::rate && field != Field::eval_loss;
}

bool is_plausible(Field field, double value) {
  switch (field) {
    case Field::loss:
    case Field::eval_loss:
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

std::string_view Scanner::text_between(std::size_t begin, std::size_t end) const {
  return std::string_view(text_)
      .substr(0, outliner_.place_in_text(end))
      .substr(outliner_.place_in_text(begin));
}

void Scanner::fill(Event& event, const Clause& clause, std::size_t begin) const {
  for (const Slot& slot : clause.slots) {
    double value = slot.constant;
    if (slot.at) {
      const char* at = text_.data() + outliner_.place_in_text(begin + *slot.at);
      const char* end = text_.data() + text_.size();
      if (*at == '+') ++at;
      value = slot.has_comma ? read_with_commas({at, end}, slot)
                             : read_number(at, end, must_be_exact(slot.field));
    }
    if (slot.is_exponential && value <= 1) {
      // Rounding has left nothing of the loss.
      event.set(Field::no_loss, 1);
      continue;
    }
    if (slot.is_exponential) value = std::log(value);
    if (slot.is_a_part) {
      const double sum = event.get(slot.field).value_or(0);
      if (value != 0 && sum != 0) event.set(Field::parts, event.get(Field::parts).value_or(0) + 1);
      value += sum;
    }
    if (slot.field == Field::trouble && value == 0) continue;
    if (is_plausible(slot.field, value)) event.set(slot.field, value);
  }
  if (event.has(Field::log_scale) && std::abs(event[Field::log_scale]) < 1000)
    event.set(Field::scale, std::exp2(event[Field::log_scale]));
  if (event.has(Field::factor) && event.has(Field::scale))
    event.set(Field::scale, event[Field::scale] * std::min(event[Field::factor], 1.0));
}

// Several messages may be glued together in one line.
void Scanner::take(const Layouts::Found& found, std::size_t at) {
  const Layout& layout = *found.layout;
  const std::size_t begin = at + found.entry.begin;
  const std::uint64_t line = line_ + found.breaks_before;
  const auto text = [&] { return text_between(begin, at + found.entry.end); };
  if (config_.open()) config_.add(text_between(at, at + found.entry.end));
  for (const Clause& clause : layout.clauses) {
    if (clause.meaning == Meaning::config) {
      config_.begin(text(), line);
      break;
    }
    if (clause.meaning == Meaning::evaluation_heading) {
      line_under_heading_ = line + 1;
      continue;
    }
    Event& event = events_.emplace_back();
    event.meaning = clause.meaning;
    event.cause = clause.cause;
    event.shape = clause.shape;
    event.line = line;
    fill(event, clause, begin);
    if (line == line_under_heading_ && event.meaning == Meaning::figures &&
        event.has(Field::loss) && !event.has_counter() && !event.has(Field::norm)) {
      event.set(Field::eval_loss, event[Field::loss]);
      event.present &= ~Event::mask(Field::loss);
    }
    if (layout.label_size > 0)
      event.source = std::hash<std::string_view>()(text_between(begin, begin + layout.label_size));
    if (event.has(Field::rank)) event.source += static_cast<std::uint64_t>(event[Field::rank]) + 1;
    if (clause.time_at)
      event.time =
          time_at(std::string_view(text_).substr(outliner_.place_in_text(begin + *clause.time_at)));
    if (clause.meaning >= Meaning::note || event.has(Field::trouble) ||
        !std::isfinite(event.get(Field::eval_loss).value_or(0)))
      event.text = text();
  }
  // A config's event comes where its text ends.
  if (config_.has_event()) events_.push_back(config_.take_event());
  line_ += found.breaks;
}

std::span<const Event> Scanner::scan() {
  events_.clear();
  text_.erase(0, scanned_);
  is_done_ = !reader_.append_to(text_);
  if (text_.find('\n') != std::string::npos) layouts_.count_lines_by('\n');
  if (is_done_) text_ += '\n';
  replace_hard_spaces(text_);
  remove_colours(text_);

  const std::size_t size = text_.size();
  text_.append(Outliner::padding, ' ');
  const std::string_view outline = outliner_.outline_of({text_.data(), size});
  std::size_t at = 0;
  while (at < outline.size()) {
    const Layouts::Found* found = layouts_.next(outline.substr(at), line_, is_done_);
    if (found == nullptr) break;
    take(*found, at);
    at += found->entry.size;
  }
  scanned_ = outliner_.place_in_text(at);
  text_.resize(size);
  // A line of digits has a short outline.
  if (size - scanned_ > 2 * line_limit) refuse_long_line(line_);
  return events_;
}

}  // namespace scalekeeper::analysis
