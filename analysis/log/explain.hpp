// Reads a training log, and says what went wrong in it or why nothing did.
#pragma once

#include <cstdint>
#include <functional>
#include <istream>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "analysis/log/run.hpp"

namespace scalekeeper::analysis {

// Of the end of the log. The first that applies wins.
enum class Verdict : std::uint8_t {
  nonfinite_loss,
  stuck_at_floor,
  nonfinite_gradients,
  diverging,
  stalling,
  healthy,
  inconclusive,
};

std::string_view to_string(Verdict verdict);

struct Explanation {
  Verdict verdict = Verdict::inconclusive;
  std::string summary;
  std::vector<Finding> findings;
  std::string advice;  // Empty for a healthy run.
  std::optional<Position> would_stop;
  std::uint64_t skipped_steps = 0;
  Run run;           // Of several optimizers or files, the one that the verdict is about.
  std::string file;  // Likewise, if several were read.
};

// Streams the log in bounded memory, telling `on_progress` now and then how many bytes are done.
// Throws InputError for a binary file, or a line over 1 MiB.
Explanation explain(std::istream& log, const std::function<void(std::uint64_t)>& on_progress = {});

// One verdict for several files, each of which is a rank or a launch of the same training.
// Each part has its `file` set. They are in the order in which the user named them.
Explanation combine_files(std::vector<Explanation> parts);

// One verdict for the optimizers of a record, by their numbers.
Explanation combine_optimizers(std::map<std::uint32_t, Explanation> parts);

// `findings` are those that were made while reading.
Explanation diagnose(Run run, std::vector<Finding> findings);

// "step 12 (line 40)", or as much of that as is known.
std::string describe(const Position& at);

// Scale, loss and gradient norm by step, with the skips marked.
std::string plot(const Explanation& explanation, std::string_view name);

}  // namespace scalekeeper::analysis
