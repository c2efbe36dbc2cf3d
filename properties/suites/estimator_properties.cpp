// What the liveness proof of `finds_a_scale` assumes of an estimator: that it cannot be kept from
// leaving the scale alone for as long as a search takes to settle.
#include <cmath>

#include "properties/suites/rapid.hpp"
#include "scalekeeper/scaler.hpp"

namespace scalekeeper::properties {
namespace {

// Above `usable`, an adversary lets a few steps through and then overflows, to break each calm.
void settles_against_an_adversary(Config config, int settle_steps) {
  const int usable = *rc::gen::inRange(-16, 33);
  const int lets_through = *rc::gen::inRange(0, settle_steps);
  const int hidden = *rc::gen::inRange(0, 13);
  const bool flag_only = *rc::gen::arbitrary<bool>();
  Choose noise = Choose::from_seed(*rc::gen::arbitrary<std::uint64_t>());
  config.init_scale = std::ldexp(1, *rc::gen::inRange(-16, 33));
  Scaler scaler(config, nullptr);

  int calm = 0;
  int since_overflow = 0;
  for (int step = 0; step < 3000 && calm < settle_steps; ++step) {
    const float scale = scaler.scale();
    const bool overflow = std::ilogb(scale) > usable && since_overflow >= lets_through;
    const Census census{.positive_inf = overflow ? 1U : 0U,
                        .max_abs = std::ldexp(scale, 15 - usable - hidden - noise.between(0, 3)),
                        .first = {}};
    const bool applied =
        scaler.step(flag_only ? Evidence::of_flag(overflow) : Evidence::of(1, census)).apply();
    since_overflow = overflow ? 0 : since_overflow + 1;
    calm += applied ? 1 : 0;
    if (calm < settle_steps && scaler.scale() != scale) calm = 0;
  }
  RC_ASSERT(calm == settle_steps);
  RC_ASSERT(scaler.state() != State::failed);
}

RC_GTEST_PROP(LivenessAssumption, MeasuredLeavesAUsableScaleAlone, ()) {
  settles_against_an_adversary({}, 20);
}

RC_GTEST_PROP(LivenessAssumption, ClassicLeavesAUsableScaleAlone, ()) {
  const int interval = *rc::gen::element(1, 2, 19, 20, 2000);
  settles_against_an_adversary({.growth_factor = *rc::gen::element(2, 16),
                                .growth_interval = interval,
                                .hysteresis = *rc::gen::inRange(1, 4),
                                .consecutive_hysteresis = *rc::gen::arbitrary<bool>()},
                               std::min(interval, 20));
}

}  // namespace
}  // namespace scalekeeper::properties
