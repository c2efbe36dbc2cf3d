#include "analysis/log/printed_config.hpp"

#include <algorithm>

#include "analysis/log/layout.hpp"
#include "scalekeeper/deepspeed.hpp"

namespace scalekeeper::analysis {
namespace {

constexpr std::size_t size_limit = std::size_t{1} << 16;
constexpr std::size_t finding_limit = 8;

}  // namespace

void PrintedConfig::begin(std::string_view line, std::uint64_t number) {
  text_.clear();
  depth_ = 0;
  first_line_ = number;
  gather(line.substr(std::min(line.find('{'), line.size())));
}

void PrintedConfig::add(std::string_view line) { gather(line.substr(label_of(line).size())); }

void PrintedConfig::gather(std::string_view text) {
  for (const char c : text) {
    text_ += c;
    depth_ += c == '{' ? 1 : c == '}' ? -1 : 0;
    if (depth_ > 0) continue;
    check();
    return;
  }
  text_ += '\n';
  if (text_.size() > size_limit) depth_ = 0;
}

void PrintedConfig::check() {
  try {
    const DeepSpeedConfig read = read_deepspeed_config(text_);
    for (const std::string& notice : read.notices) note(notice);
    Event& event = event_.emplace();
    event.meaning = read.config.scaling == Scaling::dynamic ? Meaning::dynamic_scale
                                                            : Meaning::no_dynamic_scale;
    event.line = first_line_;
    event.set(Field::floor, read.config.min_scale.value_or(1));
  } catch (const ConfigError& error) {
    // Other processes' lines often break into the printed text, which is no fault of the config.
    if (!std::string_view(error.what()).starts_with("the config")) note(error.what());
  }
}

void PrintedConfig::note(const std::string& notice) {
  const std::string text = "In the DeepSpeed config, " + notice + ".";
  if (findings_.size() < finding_limit &&
      std::ranges::count(findings_, text, &Finding::text) == 0) {
    findings_.push_back({"config", {first_line_, std::nullopt}, text});
  }
}

}  // namespace scalekeeper::analysis
