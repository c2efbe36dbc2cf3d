#include "analysis/log/matches.hpp"

#include <algorithm>
#include <deque>

#include "analysis/log/regex.hpp"

namespace scalekeeper::analysis {
namespace {

// Writes out the shorthands. Each {field} becomes a named group.
std::string expression_of(const Format& format) {
  std::string text(format.pattern);
  RE2::GlobalReplace(&text, " ", R"([ \\t]*)");
  RE2::GlobalReplace(&text, R"(\{([a-z_]+)\})", R"((?P<\1>-?(?:0(?:\\.0)?(?:e[-+]?0)?|nan|inf)))");
  return text;
}

Match match_of(const Format& format, const Regex& regex, std::string_view lower,
               const std::vector<re2::StringPiece>& groups) {
  const auto place = [&](int group) {
    return static_cast<std::size_t>(groups[group].data() - lower.data());
  };
  Match match{&format, place(0), place(0) + groups[0].size(), {}};
  for (const auto& [group, name] : regex.CapturingGroupNames()) {
    if (groups[group].empty()) continue;
    const auto field = std::ranges::find(field_names, name) - field_names.begin();
    match.slots.push_back({static_cast<Field>(field), place(group)});
  }
  if (format.flag) match.slots.push_back({*format.flag, std::nullopt, format.flag_value});
  return match;
}

}  // namespace

std::vector<Match> find_formats(std::string_view lower) {
  static const RegexSet all(formats, expression_of);
  static const std::deque<Regex> each = [] {
    std::deque<Regex> compiled;
    for (const Format& format : formats) compiled.emplace_back(expression_of(format));
    return compiled;
  }();
  std::vector<Match> found;
  for (const int row : all.rows_in(lower)) {
    std::vector<re2::StringPiece> groups(1 + each[row].NumberOfCapturingGroups());
    for (std::size_t from = 0; each[row].Match(lower, from, lower.size(), RE2::UNANCHORED,
                                               groups.data(), static_cast<int>(groups.size()));) {
      from = found.emplace_back(match_of(formats[row], each[row], lower, groups)).end;
    }
  }
  std::ranges::sort(found, {},
                    [](const Match& match) { return std::pair(match.begin, match.format); });
  std::vector<Match> apart;
  for (Match& match : found) {
    if (apart.empty() || apart.back().end <= match.begin) apart.push_back(std::move(match));
  }
  return apart;
}

}  // namespace scalekeeper::analysis
