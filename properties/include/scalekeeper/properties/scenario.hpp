// What happens to a scaler, as a value that can be generated, shrunk and printed.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "scalekeeper/config.hpp"
#include "scalekeeper/evidence.hpp"
#include "scalekeeper/properties/choose.hpp"

namespace scalekeeper::properties {

enum class Gradient : std::uint8_t {
  sound,  // 1.5 * 2^level. It overflows fp16 at a high scale, and is flushed to zero at a low one.
  zero,
  inf,  // At any scale.
  nan,
  huge,  // 3e38 once scaled: finite, but not after unscaling by a scale below 1.
};

// How the gradients reach the scaler.
enum class Route : std::uint8_t { census, one_pass, flag, accumulated };

// One optimizer's part of a step.
struct Batch {
  LossStatus loss = LossStatus::finite;
  Gradient gradient = Gradient::sound;
  int level = -4;
  int hidden = 0;  // Octaves by which some unseen fp16 value exceeds the gradient.
  std::uint32_t optimizer = 0;
  Route route = Route::census;
  std::uint32_t rank = 0;     // The rank that has this loss and gradient. The others are healthy.
  bool in_reduction = false;  // An overflow arises only in the all-reduce.

  [[nodiscard]] double loss_value() const;
  // The true gradient as a backward pass at `scale` leaves it, before it is multiplied by `scale`.
  [[nodiscard]] double gradient_at(double scale) const;

  bool operator==(const Batch&) const = default;
};

// What the user does before a stretch's first step, or in the middle of it.
enum class Aside : std::uint8_t {
  nothing,
  checkpoint,  // Saves, and goes on with a new scaler restored from that.
  checkpoint_mid_step,
  reset,
  set_scale,
  misuse,  // Makes every call that is out of order.
  repair,
};

// The same step, several times.
struct Stretch {
  int times = 1;
  std::vector<Batch> batches{Batch{}};
  Aside aside = Aside::nothing;
  int exponent = 0;  // For set_scale.

  bool operator==(const Stretch&) const = default;
};

struct Scenario {
  Config config{};
  std::vector<Stretch> script{};
  std::uint32_t ranks = 1;
  Layout layout = Layout::shards;
  bool communicate = true;  // Otherwise the ranks are replicas that each see only their own loss.
};

// Any config, several optimizers and ranks, and every aside.
Scenario generate_scenario(Choose& choose);

// Longer than any run of skips that one optimizer can have by default, and than
// any scaler's usual growth interval.
inline constexpr int longest_stretch = 2600;

// One optimizer and checkpoints only, which any scaler can play.
Scenario generate_black_box_scenario(Choose& choose);

// Scenarios that are one step simpler, boldest first.
std::vector<Scenario> simpler(const Scenario& scenario);

// C++ that builds the scenario, to paste into a test.
std::string to_source(const Scenario& scenario);

// A line of plain words for each stretch.
std::string to_story(const Scenario& scenario);

}  // namespace scalekeeper::properties
