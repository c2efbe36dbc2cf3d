// Holds any loss scaler to the rules, seeing only what goes in and what comes out.
#pragma once

#include <concepts>
#include <cstdint>
#include <exception>
#include <optional>
#include <string>
#include <vector>

#include "scalekeeper/properties/history.hpp"

namespace scalekeeper::properties {

// A scaler with one optimizer and one weight.
class Subject {
 public:
  struct Answer {
    double scale = 1;                 // After the step.
    std::optional<double> applied{};  // The gradient that the optimizer stepped with, if it did.
    bool stopped = false;             // With a deliberate error.
    bool changed = false;             // A weight or the optimizer's state did.
    std::optional<bool> said_skipped{};
  };

  struct Start {
    double scale = 1;
    Promises promises{};
  };

  Subject() = default;
  Subject(const Subject&) = delete;
  Subject(Subject&&) = delete;
  Subject& operator=(const Subject&) = delete;
  Subject& operator=(Subject&&) = delete;
  virtual ~Subject() = default;

  // Goes on with a new scaler.
  virtual Start start() = 0;
  // One step whose backward pass leaves `gradient` times the scale, rounded to fp32.
  virtual Answer step(double loss, double gradient) = 0;
  // Goes on with a new scaler, restored from this one's checkpoint. False if it has none.
  virtual bool resume() = 0;
};

// Plays a scenario from generate_black_box_scenario().
Trial play(Subject& subject, const Scenario& scenario);

struct RuleResult {
  std::string name;
  std::uint64_t cases = 0;                      // 0: the rule does not apply.
  std::optional<std::string> counterexample{};  // A shrunk scenario as a story, and what broke.
};

// One result for each rule. The same seed plays the same scenarios.
std::vector<RuleResult> audit(Subject& subject, std::uint64_t seed = 1);

// A scaler of your own. step() is given the scaled gradient, and returns the gradient for the
// optimizer, or nothing to skip. It throws to stop the run. It may also have
//
//   static Promises promises();
//   std::string save() const;  and  void load(const std::string&);
template <class S>
concept AuditableScaler = std::default_initializable<S> && requires(S scaler, float value) {
  { scaler.scale() } -> std::convertible_to<double>;
  { scaler.step(/*loss*/ value, /*gradient*/ value) } -> std::same_as<std::optional<float>>;
};

template <AuditableScaler S>
class SubjectOf final : public Subject {
 public:
  Start start() override {
    Start started{scaler_.emplace().scale()};
    if constexpr (requires { S::promises(); }) started.promises = S::promises();
    return started;
  }

  Answer step(double loss, double gradient) override {
    Answer answer;
    try {
      answer.applied =
          scaler_->step(static_cast<float>(loss), static_cast<float>(gradient * scaler_->scale()));
    } catch (const std::exception&) {
      answer.stopped = true;
    }
    answer.scale = scaler_->scale();
    return answer;
  }

  bool resume() override {
    if constexpr (requires(S scaler) { scaler.load(scaler.save()); }) {
      const auto saved = scaler_->save();
      scaler_.emplace().load(saved);
      return true;
    }
    return false;
  }

 private:
  std::optional<S> scaler_;
};

}  // namespace scalekeeper::properties
