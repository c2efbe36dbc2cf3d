// Writing small logs, and reading what `explain` makes of them.
#pragma once

#include <fmt/core.h>

#include <array>
#include <cmath>
#include <functional>
#include <sstream>
#include <string>
#include <vector>

#include "analysis/log/explain.hpp"
#include "tests/scaler/trainer.hpp"

namespace scalekeeper::analysis {

inline Explanation explained(const std::string& text) {
  std::istringstream in(text);
  return explain(in);
}

// The verdict, the skipped steps and the final scale.
inline std::string gist(const std::string& text) {
  const Explanation found = explained(text);
  return fmt::format("{} {} {}", to_string(found.verdict), found.skipped_steps,
                     found.run.scale ? fmt::format("{}", *found.run.scale) : "NA");
}

inline std::string findings(const std::string& text) {
  std::string all;
  for (const Finding& finding : explained(text).findings)
    all += finding.kind + ": " + finding.text + "\n";
  return all;
}

// The rows of a folder's expected.tsv: the file, the verdict, the skipped steps and the scale.
inline std::vector<std::array<std::string, 4>> answers_in(const std::string& folder) {
  std::vector<std::array<std::string, 4>> answers;
  std::istringstream table(read_data(folder + "/expected.tsv"));
  for (std::string row; std::getline(table, row);) {
    if (row.starts_with("file\t")) continue;
    auto& [file, verdict, skipped, scale] = answers.emplace_back();
    std::istringstream(row) >> file >> verdict >> skipped >> scale;
  }
  return answers;
}

// The pattern for each n from `first` to `last`, as lines.
inline std::string lines(const std::string& pattern, int first, int last) {
  std::string text;
  for (int n = first; n <= last; ++n) {
    text += fmt::format(fmt::runtime(pattern + "\n"), fmt::arg("n", n), fmt::arg("tens", 10 * n),
                        fmt::arg("loss", 2 + (1.0 / n)), fmt::arg("from", std::ldexp(1, 17 - n)),
                        fmt::arg("to", std::ldexp(1, 16 - n)));
  }
  return text;
}

inline std::string on_each_line(const std::string& text, const std::vector<std::string>& prefixes) {
  std::string out;
  std::istringstream in(text);
  for (std::string line; std::getline(in, line);) {
    for (const std::string& prefix : prefixes) out += prefix + line + "\n";
  }
  return out;
}

inline const std::string zero_skip =
    "[deepspeed] OVERFLOW! Rank 0 Skipping step. Attempted loss scale: {from}, reducing to {to}";
inline const std::string floor_skip =
    "[deepspeed] OVERFLOW! Rank 0 Skipping step. Attempted loss scale: 1, reducing to 1";
inline const std::string apex_skip =
    "Gradient overflow.  Skipping step, loss scaler 0 reducing loss scale to {to}";
inline const std::string training = lines("step {n} loss {loss}", 1, 30);

inline std::string verdict(const std::string& text) {
  return std::string(to_string(explained(text).verdict));
}

inline std::string record(int step, bool skipped, double loss, std::string_view more = "") {
  return fmt::format(
      R"({{"scalekeeper": 1, "step": {}, "skipped": {}, "loss": {}, "grad_norm": {}, "loss_scale": 1024.0, "state": "stable", "reason": {}{}}})"
      "\n",
      step, skipped, std::isnan(loss) ? "\"nan\"" : fmt::format("{}", loss),
      skipped ? "\"inf\"" : fmt::format("1.{}", step), skipped ? "\"overflow\"" : "null", more);
}

inline std::string for_steps(int first, int last, const std::function<std::string(int)>& line) {
  std::string text;
  for (int n = first; n <= last; ++n) text += line(n);
  return text;
}

inline std::string skipping_one_in(int period, int first, int last) {
  return for_steps(first, last, [&](int n) { return record(n, n % period == 0, 2 + (1.0 / n)); });
}

}  // namespace scalekeeper::analysis
