// The audit of a child process. docs/audit.md describes the protocol.
#include "scalekeeper/properties/audit.hpp"

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>
#include <charconv>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <sstream>

#include "analysis/text.hpp"
#include "cli/child.hpp"
#include "cli/commands.hpp"
#include "cli/files.hpp"

namespace scalekeeper::cli {
namespace {

using Json = nlohmann::ordered_json;
using Words = std::initializer_list<std::string_view>;

// An answer: one word, and then KEY=NUMBER pairs.
class Reply {
 public:
  Reply(Child& child, std::string request, Words verbs, Words keys)
      : request_(std::move(request)), text_(child.ask(request_)) {
    std::istringstream words(text_);
    words >> verb_;
    if (std::ranges::count(verbs, verb_) == 0)
      refuse(fmt::format("begin with {}", fmt::join(verbs, " or ")));
    for (std::string word; words >> word;) {
      const std::string key = word.substr(0, word.find('='));
      const char* end = word.data() + word.size();
      const auto [stop, error] =
          std::from_chars(word.data() + std::min(key.size() + 1, word.size()), end, values_[key]);
      if (std::ranges::count(keys, key) == 0 || error != std::errc() || stop != end) {
        refuse(
            fmt::format("go on with KEY=NUMBER, where KEY is one of: {}", fmt::join(keys, ", ")));
      }
    }
  }

  [[nodiscard]] bool is(std::string_view verb) const { return verb_ == verb; }

  [[nodiscard]] std::optional<double> get(const char* key) const {
    return values_.contains(key) ? std::optional(values_.at(key)) : std::nullopt;
  }

  [[nodiscard]] double need(const char* key) const {
    if (!values_.contains(key)) refuse(fmt::format("have {}=NUMBER", key));
    return values_.at(key);
  }

  [[noreturn]] void refuse(std::string_view rule) const {
    throw analysis::InputError(
        fmt::format("the child answered {:?} with {:?}, but the answer must {}", request_,
                    text_.substr(0, 200), rule));
  }

 private:
  std::string request_;
  std::string text_;
  std::string verb_;
  std::map<std::string, double> values_;
};

class ChildSubject final : public properties::Subject {
 public:
  explicit ChildSubject(const AuditOptions& options) : child_(options.command, options.timeout) {}

  Start start() override {
    const Reply reply(child_, "start", {"ready"}, {"scale", "min_scale", "max_scale", "patience"});
    Start started{reply.need("scale"),
                  {.min_scale = reply.get("min_scale"), .max_scale = reply.get("max_scale")}};
    if (const auto patience = reply.get("patience")) {
      if (!(*patience >= 1 && *patience <= 1e9)) reply.refuse("have a patience from 1 to 1e9");
      started.promises.patience = static_cast<std::int64_t>(*patience);
    }
    return started;
  }

  Answer step(double loss, double gradient) override {
    const Reply reply(child_, fmt::format("step {} {}", loss, gradient),
                      {"applied", "skipped", "stopped"},
                      {"scale", "gradient", "changed", "said_skipped"});
    Answer answer{.scale = reply.need("scale"),
                  .stopped = reply.is("stopped"),
                  .changed = reply.get("changed").value_or(0) != 0};
    if (reply.is("applied")) answer.applied = reply.need("gradient");
    if (const auto said = reply.get("said_skipped")) answer.said_skipped = *said != 0;
    return answer;
  }

  bool resume() override {
    return Reply(child_, "resume", {"resumed", "unsupported"}, {}).is("resumed");
  }

 private:
  Child child_;
};

Json as_json(const std::vector<properties::RuleResult>& results, std::uint64_t seed) {
  Json rules = Json::array();
  for (const auto& [name, cases, counterexample] : results) {
    rules.push_back({{"name", name},
                     {"holds", cases == 0 ? Json() : Json(!counterexample)},
                     {"cases", cases},
                     {"counterexample", counterexample ? Json(*counterexample) : Json()}});
  }
  return {{"seed", seed}, {"rules", rules}};
}

void print_table(const std::vector<properties::RuleResult>& results, std::uint64_t seed) {
  std::string stories;
  for (const auto& [name, cases, counterexample] : results) {
    fmt::print("{:<24}{}\n", name,
               counterexample ? "BROKEN"
               : cases == 0   ? "not applicable"
                              : fmt::format("holds ({} cases)", cases));
    if (counterexample)
      stories += fmt::format("\n{}:\n  {}\n", name,
                             boost::replace_all_copy(*counterexample, "\n", "\n  "));
  }
  if (!stories.empty())
    fmt::print("{}\nThe same audit with --seed {} replays these.\n", stories, seed);
}

}  // namespace

int audit(const AuditOptions& options) {
  const std::vector<properties::RuleResult> results = [&] {
    ChildSubject subject(options);
    return properties::audit(subject, options.seed);
  }();
  if (options.json) {
    print_json(as_json(results, options.seed));
  } else {
    print_table(results, options.seed);
  }
  const auto broken = [](const properties::RuleResult& result) {
    return result.counterexample.has_value();
  };
  return std::ranges::any_of(results, broken) ? exit_problem : exit_fine;
}

}  // namespace scalekeeper::cli
