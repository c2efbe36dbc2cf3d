// Any text is refused with a plain InputError, or is a trace that replays to sensible figures.
#include <cmath>
#include <sstream>

#include "analysis/simulate.hpp"
#include "analysis/text.hpp"
#include "fuzz/target.hpp"

void scalekeeper::fuzz::test_one(Bytes input) {
  std::istringstream in(text_of(input));
  analysis::Trace trace;
  try {
    trace = analysis::read_trace(in);
  } catch (const analysis::InputError& error) {
    require_plain(error.what());
    return;
  }
  const analysis::Variant& variant = analysis::variants[input.size() % analysis::variants.size()];
  const analysis::Replay run =
      replay(trace, variant, {}, [](const Report& report) { require_plain(report.message()); });
  const double flushed = run.flushed_share.value_or(0);
  require(flushed >= 0 && flushed <= 1, "the flushed share is a share");
  for (std::size_t s = 0; s < trace.size(); ++s) {
    require(run.exponents[s] >= -16 && run.exponents[s] <= 32, "scale_in_bounds");
    require(!run.applied[s] || std::ldexp(trace[s].backward_amax, run.exponents[s]) < 65520.001,
            "applied_is_finite");
  }
}
