#include <algorithm>

#include "scalekeeper/properties/scenario.hpp"

namespace scalekeeper::properties {
namespace {

std::vector<Batch> simpler(const Batch& batch) {
  std::vector<Batch> all;
  const auto plainer = [&](auto Batch::* field) {
    if (batch.*field != Batch{}.*field) all.emplace_back(batch).*field = Batch{}.*field;
  };
  plainer(&Batch::loss);
  plainer(&Batch::gradient);
  plainer(&Batch::level);
  plainer(&Batch::hidden);
  plainer(&Batch::route);
  plainer(&Batch::rank);
  plainer(&Batch::in_reduction);
  return all;
}

std::vector<Stretch> simpler(const Stretch& stretch) {
  std::vector<Stretch> all;
  if (stretch.times > 2) all.emplace_back(stretch).times = 1;
  for (int cut = stretch.times / 2; cut > 0; cut /= 2) all.emplace_back(stretch).times -= cut;
  if (stretch.aside != Aside::nothing) all.push_back({stretch.times, stretch.batches});
  for (std::size_t b = 0; b < stretch.batches.size(); ++b) {
    if (stretch.batches.size() > 1)
      std::erase(all.emplace_back(stretch).batches, stretch.batches[b]);
    for (const Batch& batch : simpler(stretch.batches[b]))
      all.emplace_back(stretch).batches[b] = batch;
  }
  return all;
}

}  // namespace

std::vector<Scenario> simpler(const Scenario& scenario) {
  std::vector<Scenario> all;
  for (auto s = std::ssize(scenario.script); s-- > 0;) {
    std::vector<Stretch>& script = all.emplace_back(scenario).script;
    script.erase(script.begin() + s);
  }
  if (scenario.ranks > 1) all.emplace_back(scenario).ranks = 1;
  if (scenario.config.max_norm) all.emplace_back(scenario).config.max_norm.reset();
  for (std::size_t s = 0; s < scenario.script.size(); ++s) {
    for (const Stretch& stretch : simpler(scenario.script[s]))
      all.emplace_back(scenario).script[s] = stretch;
  }
  return all;
}

}  // namespace scalekeeper::properties
