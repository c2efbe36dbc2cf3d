// Prints docs/state-machine.md from the transition table.
#include <fmt/format.h>

#include <boost/algorithm/string/replace.hpp>
#include <boost/core/demangle.hpp>
#include <boost/mp11/algorithm.hpp>
#include <map>
#include <string>
#include <typeinfo>
#include <vector>

#include "scaler/machine/table.hpp"

namespace scalekeeper::machine {
namespace {

template <class T>
std::string name_of() {
  return boost::replace_all_copy(boost::core::demangle(typeid(T).name()),
                                 "scalekeeper::machine::", "");
}

std::string words(none /*guard*/) { return ""; }

template <class Fact>
std::string words(Fact /*guard*/) {
  return name_of<Fact>();
}

template <class Fact>
std::string words(Not<Fact> /*guard*/) {
  return "not " + words(Fact{});
}

template <class... Facts>
std::string words(All<Facts...> /*guard*/) {
  return fmt::format("{}", fmt::join(std::vector{words(Facts{})...}, " and "));
}

std::string page() {
  std::map<std::pair<State, State>, std::vector<std::string>> arrows;
  std::string rows;
  boost::mp11::mp_for_each<Table>([&]<class R>(R /*row*/) {
    const State from = R::Source::id;
    const State to = R::Target::id;
    const std::string event = name_of<typename R::Evt>();
    const std::string guard = words(typename R::Guard{});
    if (from != to)
      arrows[{from, to}].push_back(guard.empty() ? event : fmt::format("{} [{}]", event, guard));
    rows += fmt::format("| {} | {} | {} | {} | {} |\n", to_string(from), event, guard,
                        name_of<typename R::Action>(), from != to ? to_string(to) : "");
  });
  std::string diagram;
  for (const auto& [ends, labels] : arrows) {
    diagram += fmt::format("    {} --> {}: {}\n", to_string(ends.first), to_string(ends.second),
                           fmt::join(labels, "<br>"));
  }
  return fmt::format(R"(# The state machine

Generated from `scaler/machine/table.hpp` by `build/release/bin/diagram > docs/state-machine.md`.
[The rules](../spec/rules.md) define the terms, and `guards.hpp` and `actions.hpp` the names.

```mermaid
stateDiagram-v2
    [*] --> warmup
{}```

An event that no row accepts changes nothing.

| State | Event | Guard | Action | Next state |
| --- | --- | --- | --- | --- |
{})",
                     diagram, rows);
}

}  // namespace
}  // namespace scalekeeper::machine

int main() {
  std::fputs(scalekeeper::machine::page().c_str(), stdout);
}  // NOLINT(*-exception-escape)
