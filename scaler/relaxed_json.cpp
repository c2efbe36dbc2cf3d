#include "scaler/relaxed_json.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <string>
#include <vector>

#include "scalekeeper/config.hpp"

namespace scalekeeper {
namespace {

using Json = nlohmann::json;

constexpr std::size_t size_limit = std::size_t{1} << 20;
constexpr int depth_limit = 64;

// Turns comments and trailing commas into spaces, so that positions in errors stay true.
std::string strict(std::string text) {
  const auto blank = [&](std::size_t from, std::size_t to) {
    for (; from < std::min(to, text.size()); ++from) text[from] = text[from] == '\n' ? '\n' : ' ';
  };
  std::size_t last = 0;  // The last character that matters.
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"') {
      for (++i; i < text.size() && text[i] != '"';) i += text[i] == '\\' ? 2 : 1;
      if (i >= text.size()) break;
    } else if (text[i] == '#' || text.compare(i, 2, "//") == 0) {
      blank(i, text.find('\n', i));
    } else if (text.compare(i, 2, "/*") == 0) {
      const std::size_t end = text.find("*/", i + 2);
      if (end == std::string::npos) break;
      blank(i, end + 2);
    } else if ((text[i] == '}' || text[i] == ']') && text[last] == ',') {
      text[last] = ' ';
    }
    if (std::string_view(" \t\r\n").find(text[i]) == std::string_view::npos) last = i;
  }
  return text;
}

}  // namespace

Json parse_relaxed_json(std::string_view text) {
  if (text.size() > size_limit) throw ConfigError("the config is larger than the limit of 1 MiB");
  std::vector<std::set<std::string>> keys;  // Of each open object.
  const auto inspect = [&](int depth, Json::parse_event_t event, Json& parsed) {
    if (depth > depth_limit) throw ConfigError("the config is nested deeper than the limit of 64");
    if (event == Json::parse_event_t::object_start) keys.emplace_back();
    if (event == Json::parse_event_t::object_end) keys.pop_back();
    if (event == Json::parse_event_t::key &&
        !keys.back().insert(parsed.get<std::string>()).second) {
      throw ConfigError(fmt::format("the key {:?} appears twice in one section of the config",
                                    parsed.get<std::string>()));
    }
    return true;
  };
  try {
    return Json::parse(strict(std::string(text)), inspect);
  } catch (const Json::exception& error) {
    std::string_view why = error.what();
    why.remove_prefix(why.find("] ") + 2);  // The library's own code for the error.
    throw ConfigError(fmt::format("the config is not valid UTF-8 JSON: {:?}", why.substr(0, 300)));
  }
}

}  // namespace scalekeeper
