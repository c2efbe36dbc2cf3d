#include "scalekeeper/properties/play.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <deque>
#include <stdexcept>
#include <utility>

#include "scalekeeper/accumulator.hpp"
#include "scalekeeper/scaler.hpp"

namespace scalekeeper::properties {
namespace {

// With a second gradient of 0.75 times a sound one, the norm is this many times the largest.
double norm_factor(const Batch& batch) { return batch.gradient == Gradient::sound ? 1.25 : 1; }

// One rank's trainer. The gradient under test is the middle one of three.
class Rank {
 public:
  Rank(const Config& config, std::uint32_t rank) : config_(config), rank_(rank), scaler_(make()) {}
  Rank(const Rank&) = delete;
  Rank(Rank&&) = delete;
  Rank& operator=(const Rank&) = delete;
  Rank& operator=(Rank&&) = delete;
  ~Rank() = default;

  Step begin_step(const Stretch& stretch, Aside aside) {
    if (aside == Aside::checkpoint) resume();
    if (aside == Aside::reset) scaler_.reset();
    if (aside == Aside::set_scale && config_.scaling == Scaling::dynamic) {
      scaler_.set_scale(std::ldexp(1, stretch.exponent));
    }
    if (aside == Aside::misuse) refuses([&] { scaler_.update(); });
    const bool repaired = aside == Aside::repair && scaler_.repair();
    reports_.clear();
    return {.aside = aside,
            .scale_before = scaler_.scale(),
            .state_before = scaler_.state(),
            .repaired = repaired};
  }

  // A backward pass whose true gradient is `gradient`.
  Evidence measure(const Batch& batch, Loss loss, double gradient) {
    values_ = {0, static_cast<float>(gradient * scaler_.scale()), 0};
    if (norm_factor(batch) > 1 && std::isfinite(gradient)) values_[2] = 0.75F * values_[1];
    const Tensor tensor{values_.data(), values_.size(), DType::fp32, "weight", masters_.data()};
    const Tensors gradients{&tensor, 1};
    Evidence evidence = batch.route == Route::one_pass      ? scaler_.unscale(loss, gradients)
                        : batch.route == Route::accumulated ? accumulate(loss, gradients)
                                                            : scaler_.measure(loss, gradients);
    if (batch.route == Route::flag)
      evidence = Evidence::of_flag(evidence.findings.census.offenders() > 0, loss);
    if (batch.in_reduction) evidence.before_reduction({});
    return evidence.on_rank(rank_);
  }

  Check check(const Batch& batch, const Evidence& evidence, Aside aside) {
    Check check{.batch = batch};
    const std::uint64_t skips_before = scaler_.skips();
    try {
      const Decision decision = scaler_.check(batch.optimizer, evidence);
      check.stopped = decision.action == Action::failed;
      check.cause = decision.cause;
      check.said_skipped = scaler_.skips() > skips_before;
      // Like an optimizer on the GPU, this one goes by the multiplier and never reads the action.
      Tensor tensor{evidence.findings.unscaled ? masters_.data() : values_.data(), values_.size()};
      check.changed = decision.multiplier != 0;
      cpu::multiply({&tensor, 1}, decision.multiplier);
      if (decision.apply()) check.applied = static_cast<const float*>(tensor.data)[1];
    } catch (const TrainingFailed& failure) {
      check.stopped = true;
      check.cause = failure.cause();
    }
    if (aside == Aside::checkpoint_mid_step) resume();
    if (aside == Aside::misuse) misuse_mid_step(batch.optimizer, evidence);
    return check;
  }

  void end_step(Step& step) {
    scaler_.update();
    step.scale_after = scaler_.scale();
    step.state_after = scaler_.state();
    step.reports = reports_;
  }

 private:
  Scaler make() {
    return Scaler(config_, [this](const Report& report) { reports_.push_back(report); });
  }

  // The other ranks run on, and must still agree with this one.
  void resume() {
    if (rank_ != 0) return;
    Scaler next = make();
    next.restore(scaler_.checkpoint());
    scaler_ = std::move(next);
  }

  // The gradient comes in the second of three micro-batches.
  Evidence accumulate(Loss loss, Tensors gradients) {
    const auto values = std::exchange(values_, {});
    accumulator_.add(scaler_, {}, gradients);
    values_ = values;
    accumulator_.add(scaler_, loss, gradients);
    values_ = {};
    accumulator_.add(scaler_, {}, gradients);
    return accumulator_.finish(scaler_);
  }

  void misuse_mid_step(std::uint32_t optimizer, const Evidence& evidence) {
    refuses([&] { (void)scaler_.check(optimizer, evidence); });
    refuses([&] { (void)scaler_.check(max_optimizers, evidence); });
    refuses([&] { (void)scaler_.step(evidence); });
    refuses([&] { scaler_.set_scale(4); });
    refuses([&] { scaler_.reconfigure({}); });
  }

  void refuses(const auto& call) {
    if (scaler_.state() == State::failed) return;
    const std::string before = scaler_.checkpoint();
    try {
      call();
    } catch (const UsageError&) {
      if (scaler_.checkpoint() == before) return;
    }
    throw std::logic_error("a call out of order was accepted, or changed the scaler");
  }

  Config config_;
  std::uint32_t rank_;
  std::vector<Report> reports_;
  Scaler scaler_;
  Accumulator accumulator_;
  std::array<float, 3> values_{};
  std::array<float, 3> masters_{};
};

void play_batch(const Scenario& scenario, std::deque<Rank>& ranks, std::vector<History>& histories,
                const Batch& batch, Aside aside) {
  const std::uint32_t owner = batch.rank % scenario.ranks;
  const auto gradient_on = [&](std::uint32_t r) {
    const bool holds_it = r == owner || scenario.layout == Layout::replicas;
    return holds_it ? batch.gradient_at(histories[r].steps.back().scale_before) : 0;
  };
  std::vector<Evidence> all;
  for (std::uint32_t r = 0; r < scenario.ranks; ++r) {
    const Loss loss =
        batch.loss == LossStatus::unknown ? Loss() : Loss(r == owner ? batch.loss_value() : 1);
    all.push_back(ranks[r].measure(batch, loss, gradient_on(r)));
  }
  for (std::uint32_t r = 0; r < scenario.ranks; ++r) {
    // Each rank puts its own evidence first, so no two merge in the same order.
    Evidence evidence = scenario.communicate ? merge(all, scenario.layout) : all.front();
    evidence.findings.loss_is_local = !scenario.communicate;
    std::ranges::rotate(all, all.begin() + 1);
    Check check = ranks[r].check(batch, evidence, aside);
    check.batch.loss = evidence.findings.loss.status;
    if (scenario.communicate || r == owner) check.batch.loss = batch.loss;
    check.gradient = gradient_on(owner);
    // Another shard's own gradient is zero, so it shows nothing of the multiplier.
    check.clip = gradient_on(r) == 0
                     ? 0
                     : std::min(scenario.config.max_norm.value_or(INFINITY) /
                                    ((norm_factor(batch) * std::abs(check.gradient)) + 1e-6),
                                1.0);
    histories[r].steps.back().checks.push_back(check);
  }
}

bool is_checkpoint(Aside aside) {
  return aside == Aside::checkpoint || aside == Aside::checkpoint_mid_step;
}

std::vector<History> play_ranks(const Scenario& scenario, bool with_checkpoints) {
  std::deque<Rank> ranks;
  for (std::uint32_t r = 0; r < scenario.ranks; ++r) ranks.emplace_back(scenario.config, r);
  Promises promises = promises_of(scenario.config);
  promises.loss_is_local = !scenario.communicate;
  std::vector<History> histories(scenario.ranks, History{promises});
  for (const Stretch& stretch : scenario.script) {
    Aside aside =
        is_checkpoint(stretch.aside) && !with_checkpoints ? Aside::nothing : stretch.aside;
    // Two steps after a failure show all there is to see.
    for (int time = 0, dead = 0; time < stretch.times && dead < 2; ++time, aside = Aside::nothing) {
      for (std::uint32_t r = 0; r < scenario.ranks; ++r)
        histories[r].steps.push_back(ranks[r].begin_step(stretch, aside));
      for (const Batch& batch : stretch.batches)
        play_batch(scenario, ranks, histories, batch, aside);
      for (std::uint32_t r = 0; r < scenario.ranks; ++r)
        ranks[r].end_step(histories[r].steps.back());
      dead += histories[0].steps.back().state_before == State::failed ? 1 : 0;
    }
  }
  return histories;
}

}  // namespace

Promises promises_of(const Config& config) {
  const bool dynamic = config.scaling == Scaling::dynamic;
  const double start = config.scaling == Scaling::none
                           ? 1
                           : std::exp2(std::round(std::log2(config.init_scale.value_or(0x1p16))));
  const double low =
      dynamic ? std::exp2(std::ceil(std::log2(config.min_scale.value_or(0x1p-16)))) : start;
  const double high = dynamic ? config.max_scale.value_or(0x1p32) : start;
  const std::int64_t descent = std::ilogb(high) - std::ilogb(low) + config.hysteresis.value_or(1);
  return {.min_scale = low,
          .max_scale = high,
          .patience = config.patience,
          .skip_limit = 2 * config.patience * (descent + 2),
          .search_limit = descent + 120,
          .power_of_two = true,
          .scaling = config.scaling};
}

Trial play(const Scenario& scenario) {
  std::vector<History> histories = play_ranks(scenario, /*with_checkpoints=*/true);
  Trial trial{.history = std::move(histories.front())};
  histories.erase(histories.begin());
  trial.other_ranks = std::move(histories);
  if (std::ranges::any_of(scenario.script, is_checkpoint, &Stretch::aside)) {
    trial.uninterrupted = std::move(play_ranks(scenario, /*with_checkpoints=*/false).front());
  }
  return trial;
}

}  // namespace scalekeeper::properties
