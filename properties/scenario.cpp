// What a batch means, and how scenarios are generated.
#include "scalekeeper/properties/scenario.hpp"

#include <algorithm>
#include <cmath>

namespace scalekeeper::properties {
namespace {

double scale_between(Choose& choose, int low, int high) {
  return std::ldexp(1, choose.between(low, high));
}

Config generate_config(Choose& choose) {
  Config config;
  config.patience = choose.among({32, 8, 1, 2, 3, 20});
  if (choose.one_in(4)) config.max_norm = choose.among({1.0, 1e-3});
  config.on_failure = choose.among({OnFailure::raise, OnFailure::return_decision});
  config.scaling = choose.among({Scaling::dynamic, Scaling::dynamic, Scaling::dynamic,
                                 Scaling::dynamic, Scaling::fixed, Scaling::none});
  if (config.scaling == Scaling::fixed) config.init_scale = scale_between(choose, -4, 20);
  if (config.scaling != Scaling::dynamic) return config;

  if (choose.one_in(2)) {
    const int low = choose.among({0, -3, 10, -126, 126});
    const int high = std::min(low + choose.among({12, 0, 1, 4, 252}), 126);
    config.min_scale = std::ldexp(1, low);
    config.max_scale = std::ldexp(1, high);
    config.init_scale = scale_between(choose, low, high);
  }
  if (choose.one_in(2)) {
    config.growth_interval = choose.among({2000, 1, 2, 5, 30});
    config.growth_factor = choose.among({2, 4, 1024});
    config.backoff_factor = choose.among({0.5, 0.25, 0x1p-10});
    config.hysteresis = choose.among({1, 2, 4});
    config.consecutive_hysteresis = choose.one_in(2);
  }
  return config;
}

Batch generate_batch(Choose& choose) {
  Batch batch;
  batch.gradient =
      choose.among({Gradient::sound, Gradient::sound, Gradient::sound, Gradient::sound,
                    Gradient::zero, Gradient::inf, Gradient::nan, Gradient::nan, Gradient::huge});
  const bool broken = batch.gradient == Gradient::inf || batch.gradient == Gradient::nan;
  if (choose.one_in(broken ? 2 : 10)) batch.loss = choose.among({LossStatus::nan, LossStatus::inf});
  if (batch.gradient == Gradient::sound) {
    batch.level = choose.one_in(2) ? choose.between(-45, 34) : choose.between(-8, 4);
    batch.hidden = choose.among({0, 0, 0, 5, 12, 24});
  }
  return batch;
}

}  // namespace

double Batch::loss_value() const {
  return loss == LossStatus::nan ? NAN : loss == LossStatus::inf ? INFINITY : 2.5;
}

double Batch::gradient_at(double scale) const {
  if (gradient == Gradient::zero) return 0;
  if (gradient == Gradient::inf) return -INFINITY;
  if (gradient == Gradient::nan) return NAN;
  if (gradient == Gradient::huge) return 3e38 / scale;
  const double value = std::ldexp(1.5, level);
  if (std::ldexp(value * scale, hidden) >= 65520) return INFINITY;
  return value * scale <= 0x1p-25 ? 0 : value;
}

Scenario generate_scenario(Choose& choose) {
  Scenario scenario{.config = generate_config(choose)};
  scenario.ranks = choose.among({1, 1, 3});
  scenario.layout = choose.among({Layout::shards, Layout::replicas});
  scenario.communicate = scenario.layout == Layout::shards || !choose.one_in(2);
  const int optimizers = choose.among({1, 1, 2, 3});
  for (int left = choose.between(1, 16); left > 0; --left) {
    Stretch stretch{.times = choose.among({1, 1, 1, 2, 3, 7, 8, 25, 110, 300}), .batches = {}};
    const int taking_part = choose.between(1, (1 << optimizers) - 1);
    for (int optimizer = 0; optimizer < optimizers; ++optimizer) {
      if ((taking_part >> optimizer & 1) == 0) continue;
      Batch& batch = stretch.batches.emplace_back(generate_batch(choose));
      batch.optimizer = optimizer == 2 ? max_optimizers - 1 : optimizer;
      batch.route = choose.among({Route::census, Route::census, Route::one_pass, Route::accumulated,
                                  scenario.config.max_norm ? Route::census : Route::flag});
      batch.rank = choose.between(0, static_cast<int>(scenario.ranks) - 1);
      batch.in_reduction = choose.one_in(8);
      if (choose.one_in(16)) batch.loss = LossStatus::unknown;
    }
    if (choose.one_in(2)) std::ranges::reverse(stretch.batches);
    if (choose.one_in(3)) {
      stretch.aside = choose.among({Aside::checkpoint, Aside::checkpoint_mid_step, Aside::reset,
                                    Aside::reset, Aside::set_scale, Aside::misuse, Aside::repair});
      if (stretch.aside == Aside::set_scale) stretch.exponent = choose.between(-20, 40);
    }
    scenario.script.push_back(stretch);
  }
  return scenario;
}

Scenario generate_black_box_scenario(Choose& choose) {
  Scenario scenario;
  for (int left = choose.between(1, 8); left > 0; --left) {
    const int times =
        choose.one_in(60) ? longest_stretch : choose.among({1, 1, 1, 2, 5, 24, 24, 60, 60, 450});
    Stretch stretch{.times = times, .batches = {generate_batch(choose)}};
    if (choose.one_in(4)) stretch.aside = Aside::checkpoint;
    scenario.script.push_back(stretch);
  }
  return scenario;
}

}  // namespace scalekeeper::properties
