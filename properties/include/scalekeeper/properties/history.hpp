// What a scaler did in a scenario, as seen from outside. What it does not reveal is left unset.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "scalekeeper/decision.hpp"
#include "scalekeeper/properties/scenario.hpp"
#include "scalekeeper/report.hpp"

namespace scalekeeper::properties {

// What a scaler says of itself. The defaults are the most lenient reading of the rules.
struct Promises {
  std::optional<double> min_scale{};  // Unset: the scale 1 is taken to be within bounds.
  std::optional<double> max_scale{};
  // Unset: it may stop at the second bad batch in a row, or at the first if it is at its floor.
  std::optional<std::int64_t> patience{};
  std::int64_t skip_limit = 2500;   // The longest run of skips that `no_endless_skipping` allows.
  std::int64_t search_limit = 400;  // The steps within which `finds_a_scale` expects success.
  bool power_of_two = false;
  bool loss_is_local = false;
  Scaling scaling = Scaling::dynamic;
};

// One optimizer's part of a step.
struct Check {
  Batch batch;
  double gradient = 0;              // The true one, as handed over: Batch::gradient_at().
  bool stopped = false;             // The scaler gave a deliberate error.
  std::optional<double> applied{};  // The gradient that the optimizer stepped with, if it did.
  double clip = 1;                  // The factor that clipping should have applied.
  bool changed = false;             // Any weight or optimizer state did.
  std::optional<bool> said_skipped{};
  Cause cause = Cause::none;
};

struct Step {
  Aside aside = Aside::nothing;
  double scale_before = 1;  // After the aside.
  double scale_after = 1;
  std::vector<Check> checks{};
  std::optional<State> state_before{};
  std::optional<State> state_after{};
  std::optional<std::vector<Report>> reports{};
  bool repaired = false;  // The aside was a repair, and the scaler accepted it.
};

struct History {
  Promises promises;
  std::vector<Step> steps{};
};

// Every run of one scenario.
struct Trial {
  History history;
  std::optional<History> uninterrupted{};  // The same without its checkpoints, if it has any.
  std::vector<History> other_ranks{};
};

}  // namespace scalekeeper::properties
