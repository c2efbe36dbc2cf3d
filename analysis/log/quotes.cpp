#include "analysis/log/quotes.hpp"

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>
#include <nlohmann/json.hpp>
#include <vector>

#include "analysis/log/regex.hpp"
#include "analysis/text.hpp"

namespace scalekeeper::analysis {
namespace {

using Json = nlohmann::json;

constexpr std::size_t longest_note = std::size_t{1} << 16;

std::string text_of(const Json& object, const char* key) {
  const auto value = object.find(key);
  return value != object.end() && value->is_string() ? excerpt(value->get<std::string>()) : "";
}

// The scaler's own sentence, or else the bare facts.
std::string describe_origin(const Json& origin) {
  if (std::string message = text_of(origin, "message"); !message.empty()) return message;
  std::vector<std::string> facts;
  for (const char* key : {"kind", "phase", "module", "operation", "source"}) {
    if (const std::string fact = text_of(origin, key); !fact.empty())
      facts.push_back(fmt::format("{} {}", key, fact));
  }
  return fmt::format("{}.", fmt::join(facts, ", "));
}

}  // namespace

std::string excerpt(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size()));
  static const Regex indentation(R"([\r\n]\s*)");
  std::string start(text.substr(0, longest_quote));
  RE2::GlobalReplace(&start, indentation, " ");
  std::string safe = printable(start);
  boost::replace_all(safe, "\\\"", "\"");
  return text.size() > longest_quote ? safe + "..." : safe;
}

std::optional<Finding> read_note(const Event& event) {
  std::string_view line = event.text;
  const std::uint64_t number = event.line;
  if (event.has(Field::id)) {
    const auto step = static_cast<std::uint64_t>(event[Field::id]);
    line.remove_prefix(std::min(line.find(fmt::format("step {}:", step)), line.size()));
    const bool is_rescue = line.find("Training goes on, with") != std::string_view::npos;
    return Finding{
        is_rescue ? "rescue" : "origin", {number, step, event[Field::id]}, "At " + excerpt(line)};
  }
  line.remove_prefix(std::min(line.find('{'), line.size()));
  const Json note = Json::parse(line.substr(0, longest_note), nullptr, /*allow_exceptions=*/false);
  if (!note.is_object() || !note.contains("at_step") || !note["at_step"].is_number_unsigned())
    return std::nullopt;
  const auto step = note["at_step"].get<std::uint64_t>();
  const Position at{number, step, static_cast<double>(step)};
  if (note.contains("origin") && note["origin"].is_object()) {
    return Finding{"origin", at,
                   fmt::format("The origin of the fault at step {}: {}", step,
                               describe_origin(note["origin"]))};
  }
  if (!note.contains("rescue") || !note["rescue"].is_array()) return std::nullopt;
  std::vector<std::string> modules;
  for (const Json& name : note["rescue"]) {
    if (name.is_string()) modules.push_back('"' + name.get<std::string>() + '"');
  }
  return Finding{"rescue", at,
                 fmt::format("At step {} the scaler moved {} to fp32.", step,
                             excerpt(fmt::format("{}", fmt::join(modules, ", "))))};
}

}  // namespace scalekeeper::analysis
