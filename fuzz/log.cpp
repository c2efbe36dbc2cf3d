// Any text is refused with a plain InputError, or explained in a way that keeps its promises.
#include <algorithm>
#include <boost/algorithm/string/replace.hpp>
#include <cmath>
#include <sstream>

#include "analysis/log/explain.hpp"
#include "analysis/log/outline.hpp"
#include "analysis/log/stencil.hpp"
#include "analysis/text.hpp"
#include "analysis/text_reader.hpp"
#include "fuzz/target.hpp"

namespace scalekeeper::fuzz {
namespace {

analysis::Explanation explain(const std::string& text) {
  std::istringstream in(text);
  return analysis::explain(in);
}

bool agree(const analysis::Explanation& one, const analysis::Explanation& other) {
  return one.verdict == other.verdict && one.skipped_steps == other.skipped_steps &&
         one.run.finite_losses.count == other.run.finite_losses.count;
}

// The events other than plain figures and headings, and the figures that are not finite.
std::size_t troubles_in(const analysis::Layout& layout) {
  return std::ranges::count_if(layout.clauses, [](const analysis::Clause& clause) {
    return (clause.meaning != analysis::Meaning::figures &&
            clause.meaning != analysis::Meaning::evaluation_heading) ||
           std::ranges::any_of(clause.slots, [](const analysis::Slot& slot) {
             return !std::isfinite(slot.constant);
           });
  });
}

// Only long logs get stencils, so one is cut here from the first lines.
void check_a_stencil(const std::string& text) {
  const std::string padded = text + std::string(analysis::Outliner::padding, ' ');
  analysis::Outliner outliner;
  std::istringstream lines(std::string(outliner.outline_of({padded.data(), text.size()})));
  std::optional<analysis::Stencil> stencil;
  for (std::string line; std::getline(lines, line);) {
    const analysis::Layout layout = analysis::layout_of(line, {});
    if (stencil && stencil->fit(line)) {
      require(troubles_in(stencil->layout()) > 0 || troubles_in(layout) == 0,
              "a stencil hides no trouble");
    } else if (analysis::Stencil::suits(line, layout) &&
               !(stencil && stencil->widen(line, layout))) {
      stencil.emplace(line, layout);
    }
  }
}

}  // namespace

void test_one(Bytes input) {
  const std::string text = text_of(input);
  try {
    const analysis::Explanation found = explain(text);
    const bool healthy = found.verdict == analysis::Verdict::healthy;
    require(healthy == found.advice.empty(), "every verdict but healthy comes with advice");
    require(!healthy || (found.run.final_bad_losses.count == 0 && !found.run.abort),
            "a bad ending is never healthy");
    require(found.run.scale.value_or(0) >= 0 && found.run.scale.value_or(0) <= INFINITY,
            "a scale is not negative");
    for (const analysis::Finding& finding : found.findings) require_plain(finding.text);
    const std::string svg = plot(found, text.substr(0, 40));
    require(std::ranges::count(svg, '<') == std::ranges::count(svg, '>'),
            "text stays text in the plot");

    const analysis::Explanation as_two_ranks = analysis::combine_files({found, found});
    require(
        as_two_ranks.verdict == found.verdict && as_two_ranks.skipped_steps == found.skipped_steps,
        "a second rank that says the same changes nothing");

    if (text.find('\r') != std::string::npos || text.starts_with("\xff\xfe") ||
        text.starts_with("\xfe\xff"))
      return;
    const analysis::Explanation again = explain(boost::replace_all_copy(text, "\n", "\r\n"));
    require(agree(again, found), "CRLF changes nothing");
    const std::size_t before_a_boundary =
        analysis::TextReader::block_bytes - std::min<std::size_t>(text.size() / 2, 9999);
    // A block takes long to fill, so only some inputs are tried across two.
    require(
        text.size() % 16 != 0 || agree(explain(".\n" + text),
                                       explain(std::string(before_a_boundary, '.') + "\n" + text)),
        "where a block ends changes nothing");
    check_a_stencil(text);
    require(explain(text + "\nsomething overflowed\n").verdict != analysis::Verdict::healthy,
            "a last line about trouble rules out healthy");
  } catch (const analysis::InputError& error) {
    require_plain(error.what());
  }
}

}  // namespace scalekeeper::fuzz
