#include "analysis/log/explain.hpp"

#include <algorithm>

#include "analysis/line_reader.hpp"
#include "analysis/log/follower.hpp"
#include "analysis/log/scanner.hpp"
#include "scalekeeper/deepspeed.hpp"

namespace scalekeeper::analysis {
namespace {

// The first batch is large, as most logs are judged whole from it. Later ones stay in the cache.
constexpr std::size_t first_batch = 100'000;
constexpr std::size_t later_batch = 8192;
constexpr std::size_t config_finding_limit = 8;

// Returns what the config says of the scale, as an event.
std::optional<Event> check_config(const std::string& text, std::uint64_t line,
                                  std::vector<Finding>& findings) {
  const auto add = [&](const std::string& notice) {
    const std::string finding = "In the DeepSpeed config, " + notice + ".";
    if (findings.size() < config_finding_limit &&
        std::ranges::count(findings, finding, &Finding::text) == 0) {
      findings.push_back({"config", {line, std::nullopt}, finding});
    }
  };
  try {
    const DeepSpeedConfig read = read_deepspeed_config(text);
    for (const std::string& notice : read.notices) add(notice);
    Event event{};
    event.meaning = read.config.scaling == Scaling::dynamic ? Meaning::dynamic_scale
                                                            : Meaning::no_dynamic_scale;
    event.line = line;
    event.set(Field::floor, read.config.min_scale.value_or(1));
    return event;
  } catch (const ConfigError& error) {
    // Other processes' lines often break into the printed text, which is no fault of the config.
    if (!std::string_view(error.what()).starts_with("the config")) add(error.what());
    return std::nullopt;
  }
}

}  // namespace

Explanation explain(std::istream& log, const std::function<void(std::uint64_t)>& on_progress) {
  LineReader lines(log);
  Scanner scanner;
  Follower follower;
  std::vector<Event> events;
  std::vector<Finding> findings;
  std::size_t batch = first_batch;
  std::uint64_t reported = 0;
  while (const std::optional<std::string_view> line = lines.next()) {
    scanner.scan(*line, lines.line_number(), events);
    if (const std::optional<std::string> config = scanner.take_config()) {
      if (const auto event = check_config(*config, lines.line_number(), findings))
        events.push_back(*event);
    }
    if (events.size() >= batch) {
      follower.follow(events);
      events.clear();
      batch = later_batch;
    }
    if (on_progress && lines.bytes_read() != reported) on_progress(reported = lines.bytes_read());
  }
  follower.follow(events);
  return diagnose(std::move(follower).finish(), std::move(findings));
}

}  // namespace scalekeeper::analysis
