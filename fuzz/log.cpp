// Any text is refused with a plain InputError, or explained in a way that keeps its promises.
#include <algorithm>
#include <boost/algorithm/string/replace.hpp>
#include <sstream>

#include "analysis/log/explain.hpp"
#include "analysis/text.hpp"
#include "fuzz/target.hpp"

namespace scalekeeper::fuzz {
namespace {

analysis::Explanation explain(const std::string& text) {
  std::istringstream in(text);
  return analysis::explain(in);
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
    require(again.verdict == found.verdict && again.skipped_steps == found.skipped_steps,
            "CRLF changes nothing");
    require(explain(text + "\nsomething overflowed\n").verdict != analysis::Verdict::healthy,
            "a last line about trouble rules out healthy");
  } catch (const analysis::InputError& error) {
    require_plain(error.what());
  }
}

}  // namespace scalekeeper::fuzz
