#include "scalekeeper/properties/audit.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "scalekeeper/properties/rules.hpp"

namespace scalekeeper::properties {
namespace {

// In steps, so that a slow scaler's audit takes a known time and still repeats exactly.
constexpr std::size_t random_budget = 40'000;
constexpr std::size_t shrinking_budget = 15'000;  // For each broken rule.

// `resumed` tells whether a checkpoint was restored.
History play_once(Subject& subject, const Scenario& scenario, bool with_checkpoints,
                  bool& resumed) {
  auto [scale, promises] = subject.start();
  History history{promises};
  bool stopped = false;
  for (const Stretch& stretch : scenario.script) {
    // A trainer saves nothing after its scaler has stopped it.
    if (stretch.aside == Aside::checkpoint && with_checkpoints && !stopped)
      resumed = subject.resume() || resumed;
    const Batch& batch = stretch.batches.front();
    for (int time = 0; time < stretch.times && !(stopped && time > 0); ++time) {
      const double gradient = batch.gradient_at(scale);
      const Subject::Answer answer = subject.step(batch.loss_value(), gradient);
      const Check check{.batch = batch,
                        .gradient = gradient,
                        .stopped = answer.stopped,
                        .applied = answer.applied,
                        .changed = answer.changed,
                        .said_skipped = answer.said_skipped};
      history.steps.push_back({.scale_before = std::exchange(scale, answer.scale),
                               .scale_after = answer.scale,
                               .checks = {check}});
      stopped = stopped || answer.stopped;
    }
  }
  return history;
}

std::size_t cost_of(const Trial& trial) {
  return trial.history.steps.size() +
         (trial.uninterrupted ? trial.uninterrupted->steps.size() : 0) + 1;
}

// Each kind of batch for a long time, between two healthy stretches. Chance may miss one of these.
std::vector<Scenario> sweep() {
  std::vector<Scenario> all;
  for (const Gradient gradient : {Gradient::sound, Gradient::zero, Gradient::inf, Gradient::nan}) {
    for (const LossStatus loss : {LossStatus::finite, LossStatus::nan}) {
      all.push_back(
          {.script = {{.times = 40},
                      {.times = longest_stretch, .batches = {{.loss = loss, .gradient = gradient}}},
                      {.times = 40}}});
    }
  }
  // A long calm with a checkpoint in it, and a scale that is pushed down, then up against fp32.
  all.push_back({.script = {{.times = longest_stretch / 2},
                            {.times = longest_stretch / 2, .aside = Aside::checkpoint}}});
  all.push_back({.script = {{.times = 60, .batches = {{.level = 20}}},
                            {.batches = {{.gradient = Gradient::huge}}}}});
  return all;
}

// The part of a scenario that was played up to a step. After a stop, a stretch is played once.
Scenario up_to_step(Scenario scenario, std::size_t last, const History& history) {
  std::size_t step = 0;
  bool stopped = false;
  for (Stretch& stretch : scenario.script) {
    int played = 0;
    for (; played < stretch.times && step < last && !(stopped && played > 0); ++played) {
      stopped = history.steps[step++].checks.front().stopped || stopped;
    }
    stretch.times = played;
  }
  std::erase_if(scenario.script, [](const Stretch& stretch) { return stretch.times == 0; });
  return scenario;
}

std::string shrink(Subject& subject, const Rule& rule, Scenario scenario, Violation violation) {
  std::size_t spent = 0;
  for (bool improved = true; improved;) {
    improved = false;
    for (const Scenario& candidate : simpler(scenario)) {
      if (spent > shrinking_budget) break;
      const Trial trial = play(subject, candidate);
      spent += cost_of(trial);
      if (const auto still = rule.judge(trial).violation) {
        violation = *still;
        scenario = up_to_step(candidate, violation.step, trial.history);
        improved = true;
        break;
      }
    }
  }
  return fmt::format("{}At step {}, {}.", to_story(scenario), violation.step, violation.what);
}

}  // namespace

Trial play(Subject& subject, const Scenario& scenario) {
  bool resumed = false;
  Trial trial{play_once(subject, scenario, /*with_checkpoints=*/true, resumed)};
  if (resumed)
    trial.uninterrupted = play_once(subject, scenario, /*with_checkpoints=*/false, resumed);
  return trial;
}

std::vector<RuleResult> audit(Subject& subject, std::uint64_t seed) {
  struct Failure {
    Scenario scenario;
    Violation violation;
  };
  std::vector<RuleResult> results;
  for (const Rule& rule : rules()) results.push_back({std::string(rule.name)});
  std::vector<std::optional<Failure>> earliest(results.size());

  const auto judge = [&](const Scenario& scenario) {
    const Trial trial = play(subject, scenario);
    for (std::size_t r = 0; r < results.size(); ++r) {
      const auto [cases, violation] = rules()[r].judge(trial);
      results[r].cases += cases;
      std::optional<Failure>& kept = earliest[r];
      if (!violation || (kept && kept->violation.step <= violation->step)) continue;
      kept = {up_to_step(scenario, violation->step, trial.history), *violation};
    }
    return cost_of(trial);
  };
  for (const Scenario& scenario : sweep()) judge(scenario);
  Choose choose = Choose::from_seed(seed);
  for (std::size_t spent = 0; spent < random_budget;)
    spent += judge(generate_black_box_scenario(choose));

  for (std::size_t r = 0; r < results.size(); ++r) {
    if (const auto& failure = earliest[r])
      results[r].counterexample =
          shrink(subject, rules()[r], failure->scenario, failure->violation);
  }
  return results;
}

}  // namespace scalekeeper::properties
