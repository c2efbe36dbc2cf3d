#include "analysis/log/explain.hpp"

#include <unistd.h>

#include <chrono>
#include <cmath>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "analysis/text.hpp"
#include "cli/commands.hpp"
#include "cli/files.hpp"

namespace scalekeeper::cli {
namespace {

using analysis::Explanation;
using analysis::Verdict;
using Json = nlohmann::ordered_json;

// Shows how far a long read has got, on a terminal only.
class Progress {
 public:
  explicit Progress(const std::string& path) {
    std::error_code unknown;
    const std::uintmax_t size = std::filesystem::file_size(path, unknown);
    if (!unknown && path != "-") of_total_ = fmt::format(" of {}", size >> 20);
  }
  Progress(const Progress&) = delete;
  Progress(Progress&&) = delete;
  Progress& operator=(const Progress&) = delete;
  Progress& operator=(Progress&&) = delete;

  ~Progress() {
    if (shown_) std::fputs("\r\x1b[K", stderr);
  }

  void show(std::uint64_t bytes) {
    const auto now = std::chrono::steady_clock::now();
    if (!on_terminal_ || now - last_ < std::chrono::milliseconds(200)) return;
    fmt::print(stderr, "\rread {}{} MiB", bytes >> 20, of_total_);
    last_ = now;
    shown_ = true;
  }

 private:
  std::string of_total_;
  bool on_terminal_ = isatty(STDERR_FILENO) != 0;
  bool shown_ = false;
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
};

Json or_null(const auto& value) { return value ? Json(*value) : Json(); }

Json as_json(const Explanation& explanation) {
  Json findings = Json::array();
  for (const auto& [kind, at, text, file] : explanation.findings) {
    findings.push_back({{"kind", kind},
                        {"step", or_null(at.step)},
                        {"line", at.line > 0 ? Json(at.line) : Json()},
                        {"message", text}});
    if (!file.empty()) findings.back()["file"] = file;
  }
  const auto& stop = explanation.would_stop;
  Json json{
      {"verdict", to_string(explanation.verdict)},
      {"summary", explanation.summary},
      {"skipped_steps", explanation.skipped_steps},
      {"final_scale", or_null(explanation.run.scale)},
      {"findings", findings},
      {"advice", explanation.advice},
      {"would_stop", stop ? Json{{"step", or_null(stop->step)}, {"line", stop->line}} : Json()}};
  if (!explanation.file.empty()) json["file"] = explanation.file;
  return json;
}

void print_text(const Explanation& explanation) {
  const analysis::Run& run = explanation.run;
  fmt::print("{}: {}\n\n", to_string(explanation.verdict), explanation.summary);
  if (!explanation.file.empty()) fmt::print("In {}:\n", analysis::printable(explanation.file));
  for (const analysis::Finding& finding : explanation.findings) fmt::print("- {}\n", finding.text);
  fmt::print("{}Skipped steps: {}. Final scale: {}.\n", explanation.findings.empty() ? "" : "\n",
             explanation.skipped_steps, run.scale ? fmt::format("{}", *run.scale) : "not shown");
  if (explanation.would_stop)
    fmt::print("scalekeeper would have stopped by {}.\n", describe(*explanation.would_stop));
  if (!explanation.advice.empty()) {
    fmt::print("{}: {}\n",
               explanation.verdict == Verdict::inconclusive ? "Next time" : "What to try",
               explanation.advice);
  }
}

Explanation explain_file(const std::string& path) {
  Explanation explanation;
  read_file(path, [&](std::istream& in) {
    Progress progress(path);
    explanation = analysis::explain(in, [&](std::uint64_t bytes) { progress.show(bytes); });
  });
  return explanation;
}

bool can_be_read_again(const std::string& path) {
  return path != "-" && std::filesystem::is_regular_file(path);
}

Explanation explain_files(const ExplainOptions& options) {
  if (options.logs.size() == 1) return explain_file(options.logs.front());
  std::vector<Explanation> parts;
  for (const std::string& path : options.logs) {
    Explanation& part = parts.emplace_back(explain_file(path));
    part.file = path;
    // A job can have thousands of ranks. The file that decides is read again for its plot.
    if (can_be_read_again(path)) part.run.series = {};
  }
  Explanation whole = analysis::combine_files(std::move(parts));
  if (!options.plot.empty() && can_be_read_again(whole.file))
    whole.run.series = explain_file(whole.file).run.series;
  return whole;
}

}  // namespace

int explain(const ExplainOptions& options) {
  const Explanation explanation = explain_files(options);
  if (!options.plot.empty()) {
    const std::string& path = explanation.file.empty() ? options.logs.front() : explanation.file;
    const std::string name =
        path == "-" ? "the log" : std::filesystem::path(path).filename().string();
    write_file(options.plot, plot(explanation, name), options.logs);
  }
  if (options.json) {
    print_json(as_json(explanation));
  } else {
    print_text(explanation);
  }
  if (explanation.verdict == Verdict::inconclusive) return exit_unusable;
  return explanation.verdict == Verdict::healthy ? exit_fine : exit_problem;
}

}  // namespace scalekeeper::cli
