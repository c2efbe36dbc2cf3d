#include "properties/regret/workload.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <boost/random/normal_distribution.hpp>
#include <cmath>
#include <random>

namespace scalekeeper::properties {
namespace {

constexpr int fewest_steps = 2000;
constexpr int longest_burst = 31;  // One less than the default patience.

// Walks through a rhythm. A random one leaves a step free before each run, so runs never join.
class Picker {
 public:
  explicit Picker(const Rhythm& rhythm) : rhythm_(rhythm) {}

  bool next(int step, std::mt19937_64& random) {
    if (rhythm_.period == 0) return false;
    const int gap = rhythm_.period - rhythm_.length;
    if (!rhythm_.random) return step % rhythm_.period >= gap;
    if (left_ == 0 && random() % gap == 0) left_ = rhythm_.length + 1;
    if (left_ == 0) return false;
    return --left_ < rhythm_.length;
  }

 private:
  Rhythm rhythm_;
  int left_ = 0;
};

Rhythm generate_rhythm(Choose& choose, int longest) {
  const int length = choose.one_in(3) ? choose.between(1, longest) : 1;
  const int gap = choose.between(1, choose.among({1, 4, 16, 64, 256, 1024, 4096}));
  return {.period = length + gap, .length = length, .random = choose.one_in(2)};
}

// Changes some features of the phase before. In a steady workload, only the incurable batches.
Phase generate_phase(Choose& choose, Phase phase, bool with_incurable, bool steady) {
  phase.steps = choose.between(1, choose.among({2000, 20, 200, 2000, 8000, 20000}));
  if (with_incurable && choose.one_in(2)) {
    phase.incurable = choose.one_in(4) ? Rhythm{} : generate_rhythm(choose, longest_burst);
    phase.nan_loss = choose.one_in(2);
  }
  if (steady) return phase;
  phase.level += phase.drift;
  if (phase.fp32_level) *phase.fp32_level += phase.fp32_drift;
  phase.fp32_drift = 0;
  if (choose.one_in(2)) phase.level = choose.between(-40, 20);
  phase.drift = choose.one_in(3) ? choose.between(-24, 24) : 0;
  if (choose.one_in(3)) phase.noise = choose.among({3, 0, 1, 10, 20, 30});
  if (choose.one_in(4)) phase.unseen = choose.between(0, 24);
  if (choose.one_in(3)) {
    phase.other_task = choose.one_in(4) ? Rhythm{} : generate_rhythm(choose, 500);
    phase.other_offset = choose.between(-40, 40);
  }
  if (choose.one_in(4)) phase.zeros = choose.one_in(4) ? Rhythm{} : generate_rhythm(choose, 500);
  if (choose.one_in(5)) {
    phase.fp32_level = choose.between(-20, 20);
    phase.fp32_drift = choose.one_in(2) ? choose.between(-20, 20) : 0;
  }
  return phase;
}

// Whether some scale within the default bounds overflows on no batch, and keeps the gradients of
// the more frequent task.
bool has_usable_scale(const Phase& phase) {
  constexpr int highest_level = 16 + 15;  // At the lowest scale.
  constexpr int lowest_level = -32 - 12;  // At the highest.
  constexpr int widest_span = 28;
  const int offset = phase.other_task.period > 0 ? phase.other_offset : 0;
  const bool other_is_usual = 2 * phase.other_task.length > phase.other_task.period;
  const int usual = phase.level + (other_is_usual ? offset : 0);
  const int tail = (phase.noise / 2) + 1;  // Five standard deviations.
  const int top = phase.level + std::max(offset, 0) + phase.unseen + tail;
  return top - usual <= widest_span && top + std::max(phase.drift, 0) <= highest_level &&
         usual + std::min(phase.drift, 0) >= lowest_level;
}

bool covered(const Workload& workload) {
  return std::ranges::all_of(workload.phases, [](const Phase& phase) {
    const Rhythm& incurable = phase.incurable;
    return has_usable_scale(phase) &&
           (incurable.period == 0 || 10 * incurable.length <= 3 * incurable.period) &&
           phase.fp32_level.value_or(0) + phase.fp32_drift <= 60;  // It must fit fp32 once scaled.
  });
}

std::string to_source(const Rhythm& rhythm) {
  return fmt::format("{{{}, {}, {}}}", rhythm.period, rhythm.length, rhythm.random);
}

std::string to_source(const Phase& phase) {
  std::string text = fmt::format(".steps = {}, .level = {}", phase.steps, phase.level);
  const auto add = [&](bool differs, std::string_view name, const auto& value) {
    if (differs) text += fmt::format(", .{} = {}", name, value);
  };
  add(phase.drift != 0, "drift", phase.drift);
  add(phase.noise != Phase{}.noise, "noise", phase.noise);
  add(phase.unseen != 0, "unseen", phase.unseen);
  add(phase.other_task.period != 0, "other_task", to_source(phase.other_task));
  add(phase.other_task.period != 0, "other_offset", phase.other_offset);
  add(phase.zeros.period != 0, "zeros", to_source(phase.zeros));
  add(phase.fp32_level.has_value(), "fp32_level", phase.fp32_level.value_or(0));
  add(phase.fp32_drift != 0, "fp32_drift", phase.fp32_drift);
  add(phase.incurable.period != 0, "incurable", to_source(phase.incurable));
  add(phase.incurable.period != 0 && phase.nan_loss, "nan_loss", true);
  return "{" + text + "}";
}

}  // namespace

std::vector<Load> loads_of(const Workload& workload) {
  std::mt19937_64 random(workload.seed);
  boost::random::normal_distribution<double> gauss;  // The same on every platform.
  std::vector<Load> loads;
  for (const Phase& phase : workload.phases) {
    Picker other_task(phase.other_task);
    Picker zeros(phase.zeros);
    Picker incurable(phase.incurable);
    for (int step = 0; step < phase.steps; ++step) {
      const double progress = static_cast<double>(step) / phase.steps;
      const double level = phase.level + (phase.drift * progress) +
                           (other_task.next(step, random) ? phase.other_offset : 0);
      Load load{.largest = std::exp2(level + (gauss(random) * phase.noise / 10)),
                .unseen = std::ldexp(1, phase.unseen)};
      if (phase.fp32_level)
        load.fp32_only = std::exp2(*phase.fp32_level + (phase.fp32_drift * progress));
      if (zeros.next(step, random)) load = {};
      if (incurable.next(step, random)) load = {.largest = NAN, .nan_loss = phase.nan_loss};
      loads.push_back(load);
    }
  }
  return loads;
}

Workload generate_workload(Choose& choose) {
  Workload workload{.seed = static_cast<std::uint64_t>(choose.between(0, 255))};
  const bool with_incurable = choose.one_in(3);
  const bool steady = with_incurable && choose.one_in(2);
  int steps = 0;
  // A phase that the rule does not cover is left out.
  for (int tries = choose.between(1, 10); tries > 0; --tries) {
    const Phase last = workload.phases.empty() ? Phase{} : workload.phases.back();
    workload.phases.push_back(
        generate_phase(choose, last, with_incurable, steady && !workload.phases.empty()));
    if (!covered(workload)) workload.phases.pop_back();
  }
  if (workload.phases.empty()) workload.phases.emplace_back();
  for (const Phase& phase : workload.phases) steps += phase.steps;
  workload.phases.back().steps += std::max(fewest_steps - steps, 0);
  return workload;
}

std::vector<Workload> simpler(const Workload& workload) {
  std::vector<Workload> all;
  const auto offer = [&](std::size_t p, const auto& change) {
    Workload next = workload;
    change(next.phases[p]);
    std::erase_if(next.phases, [](const Phase& phase) { return phase.steps == 0; });
    int steps = 0;
    for (const Phase& phase : next.phases) steps += phase.steps;
    if (next.phases != workload.phases && steps >= fewest_steps && covered(next))
      all.push_back(next);
  };
  for (std::size_t p = 0; p < workload.phases.size(); ++p) {
    offer(p, [](Phase& phase) { phase.steps = 0; });
    offer(p, [](Phase& phase) { phase.incurable = {}; });
    offer(p, [](Phase& phase) { phase.other_task = {}; });
    offer(p, [](Phase& phase) { phase.zeros = {}; });
    offer(p, [](Phase& phase) { phase.fp32_drift = 0; });
    offer(p, [](Phase& phase) { phase.fp32_level = {}; });
    offer(p, [](Phase& phase) { phase.unseen = 0; });
    offer(p, [](Phase& phase) { phase.drift = 0; });
    offer(p, [](Phase& phase) { phase.noise = Phase{}.noise; });
    offer(p, [](Phase& phase) { phase.steps /= 2; });
  }
  return all;
}

std::string to_source(const Workload& workload) {
  std::string text = "Workload{.phases = {";
  for (const Phase& phase : workload.phases) text += "\n    " + to_source(phase) + ",";
  return fmt::format("{}}}, .seed = {}}}", text, workload.seed);
}

}  // namespace scalekeeper::properties
