#include "analysis/log/stencil.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "analysis/log/number.hpp"
#include "analysis/log/pairs.hpp"

namespace scalekeeper::analysis {
namespace {

constexpr std::size_t nowhere = std::string_view::npos;
constexpr std::size_t longest_outline = std::size_t{1} << 16;  // It bounds the memory.

bool is_in_word(char c) { return is_letter(c) || c == '0'; }

// Each number that is read has a place, and so has a skip's time.
void for_each_place(auto& layout, const auto& visit) {
  for (auto& clause : layout.clauses) {
    for (auto& slot : clause.slots) {
      if (slot.at) visit(*slot.at);
    }
    if (clause.time_at) visit(*clause.time_at);
  }
}

// A line's sections begin at its start and at each place.
std::vector<std::uint32_t> starts_of(const Layout& layout) {
  std::vector<std::uint32_t> starts{0};
  for_each_place(layout, [&](std::uint32_t place) { starts.push_back(place); });
  std::ranges::sort(starts);
  return starts;
}

std::string_view section_of(std::string_view outline, const std::vector<std::uint32_t>& starts,
                            std::size_t index) {
  return outline.substr(0, index + 1 < starts.size() ? starts[index + 1] : nowhere)
      .substr(starts[index]);
}

// They make the same events from their first number, their second, and so on.
bool say_the_same(const Layout& ours, const Layout& theirs) {
  const auto is_alike = [&](const Clause& one, const Clause& other) {
    return one.meaning == other.meaning && one.cause == other.cause && one.shape == other.shape &&
           one.time_at.has_value() == other.time_at.has_value() &&
           std::ranges::equal(one.slots, other.slots, [](const Slot& a, const Slot& b) {
             return a.field == b.field && a.at.has_value() == b.at.has_value() &&
                    a.has_comma == b.has_comma && a.is_a_part == b.is_a_part &&
                    std::bit_cast<std::uint64_t>(a.constant) ==
                        std::bit_cast<std::uint64_t>(b.constant);
           });
  };
  return ours.label_size == theirs.label_size && ours.separator == theirs.separator &&
         std::ranges::equal(ours.clauses, theirs.clauses, is_alike);
}

// Whether what follows the text could be the value of a key that we read.
bool ends_in_a_known_key(std::string_view text) {
  if (text.empty() || is_in_name(text.back())) return false;
  while (!text.empty() && !is_in_name(text.back())) text.remove_suffix(1);
  const auto name = std::ranges::find_if_not(text.rbegin(), text.rend(), is_in_name).base();
  return role_of(normal_key({name, text.end()})).kind == Role::Kind::figure;
}

}  // namespace

bool Stencil::suits(std::string_view outline, const Layout& layout) {
  return outline.size() <= longest_outline && layout.is_worth_reading && !layout.new_tables;
}

Stencil::Stencil(std::string_view outline, Layout layout)
    : layout_(std::move(layout)), starts_(starts_of(layout_)) {
  for (std::size_t i = 0; i < starts_.size(); ++i)
    sections_.push_back({std::string(section_of(outline, starts_, i)), ""});
  for_each_place(layout_, [&](std::uint32_t place) {
    section_of_place_.push_back(std::ranges::upper_bound(starts_, place) - starts_.begin() - 1);
  });
  is_a_sentence_ = std::ranges::any_of(layout_.clauses, [](const Clause& clause) {
    return clause.meaning != Meaning::figures && clause.meaning != Meaning::unread;
  });
}

// `text` is the section's head, what is in the hole, and the tail.
bool Stencil::may_fill(const Section& section, std::string_view text) const {
  const std::size_t begin = section.head.size();
  const std::size_t end = text.size() - section.tail.size();
  const std::string_view hole = text.substr(begin, end - begin);
  if (section.is_padding) {
    // Blanks, or a progress bar.
    return std::ranges::all_of(hole,
                               [](unsigned char c) { return c == ' ' || c == '#' || c > 127; });
  }
  if (layout_.separator != 0) {
    // In a row, only the number of cells matters. A separator between quotes does not add one.
    const bool is_quoted = section.head.ends_with('"') && section.tail.starts_with('"');
    if (hole.empty() || hole.find('"') != nowhere ||
        (!is_quoted && hole.find(layout_.separator) != nowhere))
      return false;
  }
  if (is_a_sentence_ && hole.find(' ') != nowhere) return false;
  return !may_change_the_reading(text.substr(0, end + 1).substr(begin > 0 ? begin - 1 : 0));
}

bool Stencil::widen(Section& section, std::string_view text, std::size_t index) const {
  if (!section.has_hole && section.head == text) return true;
  // This stands for the lines that have fitted so far.
  const std::string known = section.head + section.tail;
  std::size_t head = std::ranges::mismatch(section.head, text).in2 - text.begin();
  const std::string_view old_tail = section.has_hole ? section.tail : known;
  std::size_t tail =
      std::mismatch(text.rbegin(), text.rend(), old_tail.rbegin(), old_tail.rend()).first -
      text.rbegin();
  // A hole takes whole words, and leaves the number before it alone.
  while (head > 0 && is_in_word(text[head - 1])) --head;
  tail = std::min(tail, std::min(text.size(), known.size()) - head);
  while (tail > 0 && is_in_word(text[text.size() - tail])) --tail;
  if (index == 0 ? head < layout_.label_size
                 : std::ranges::all_of(text.substr(0, head), is_in_name))
    return false;

  section = {known.substr(0, head), known.substr(known.size() - tail), /*has_hole=*/true};
  const bool is_last = index + 1 == sections_.size();
  if (section.tail.empty() && !is_last) return false;
  section.is_padding =
      layout_.separator == 0 && ((!is_last && std::ranges::none_of(section.tail, is_letter)) ||
                                 ends_in_a_known_key(section.head));
  return may_fill(section, known) && may_fill(section, text);
}

bool Stencil::widen(std::string_view outline, const Layout& layout) {
  if (!say_the_same(layout_, layout)) return false;
  const std::vector<std::uint32_t> starts = starts_of(layout);
  std::vector<Section> wider = sections_;
  for (std::size_t i = 0; i < wider.size(); ++i) {
    if (!widen(wider[i], section_of(outline, starts, i), i)) return false;
  }
  sections_ = std::move(wider);
  return true;
}

bool Stencil::fit(std::string_view outline) {
  std::string_view rest = outline;
  for (std::size_t i = 0; i < sections_.size(); ++i) {
    const Section& section = sections_[i];
    starts_[i] = static_cast<std::uint32_t>(outline.size() - rest.size());
    if (!rest.starts_with(section.head)) return false;
    std::size_t size = section.head.size();
    if (section.has_hole) {
      const std::size_t tail =
          i + 1 < sections_.size() ? rest.find(section.tail, size) : rest.rfind(section.tail);
      if (tail == nowhere || tail < size) return false;
      size = tail + section.tail.size();
      if (!may_fill(section, rest.substr(0, size))) return false;
    }
    rest.remove_prefix(size);
  }
  if (!rest.empty()) return false;
  auto section = section_of_place_.begin();
  for_each_place(layout_, [&](std::uint32_t& place) { place = starts_[*section++]; });
  return true;
}

}  // namespace scalekeeper::analysis
