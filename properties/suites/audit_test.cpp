// The audit finds a planted fault for each rule that it can see, and none where there is none.
#include "scalekeeper/properties/audit.hpp"

#include <gmock/gmock.h>

#include <cmath>
#include <set>

#include "scalekeeper/properties/play.hpp"
#include "scalekeeper/scaler.hpp"

namespace scalekeeper::properties {
namespace {

// A small scaler that keeps every rule, but for the one that it is told to break.
class Planted final : public Subject {
 public:
  explicit Planted(std::string fault) : fault_(std::move(fault)) {}

  Start start() override {
    now_ = {};
    return {now_.scale, {.min_scale = lowest, .max_scale = highest, .patience = patience}};
  }

  Answer step(double loss, double gradient) override {
    const double used = now_.scale;
    const auto scaled = static_cast<float>(gradient * used);
    const auto unscaled = static_cast<float>(scaled / used);
    if (now_.strikes >= (breaks("no_false_failure") ? 2 : patience)) {
      if (!breaks("failed_is_final")) return {.scale = used, .stopped = true};
      now_.strikes = 0;
    }
    if (!std::isfinite(breaks("applied_is_finite") ? scaled : unscaled))
      return skip(std::isfinite(loss));
    now_.strikes = 0;
    now_.warm = true;
    if (++now_.clean % interval() == 0 && (used < highest || breaks("scale_in_bounds")))
      now_.scale *= 2;
    const auto divisor = static_cast<float>(breaks("same_scale_both_ways") ? now_.scale : used);
    if (breaks("only_a_skip_lowers") && now_.clean == 1100 && used > lowest) now_.scale /= 2;
    return {.scale = now_.scale, .applied = scaled / divisor, .changed = true};
  }

  bool resume() override {
    if (breaks("resume_is_exact")) now_.clean = 0;
    return true;
  }

 private:
  static constexpr double lowest = 0.25;
  static constexpr double highest = 0x1p17;
  static constexpr int patience = 30;

  [[nodiscard]] bool breaks(std::string_view rule) const { return fault_ == rule; }
  [[nodiscard]] int interval() const { return breaks("finds_a_scale") ? 3 : 1000; }

  Answer skip(bool finite_loss) {
    const bool curable =
        now_.scale > lowest && (finite_loss || !now_.warm || breaks("bad_loss_keeps_scale"));
    if (curable) {
      now_.scale /= 2;
    } else if (!breaks("no_endless_skipping") &&
               ++now_.strikes >= (breaks("no_false_failure") ? 2 : patience)) {
      return {.scale = now_.scale, .stopped = true};
    } else if (breaks("overflow_never_raises") && now_.strikes == 1 && finite_loss) {
      now_.scale *= 2;
    }
    return {.scale = now_.scale, .changed = breaks("skip_changes_nothing")};
  }

  struct Counters {
    double scale = 65536;
    int clean = 0;
    int strikes = 0;
    bool warm = false;
  } now_;
  std::string fault_;
};

std::set<std::string> broken_rules(Subject& subject) {
  std::set<std::string> names;
  for (const RuleResult& result : audit(subject)) {
    if (result.counterexample) names.insert(result.name);
  }
  return names;
}

TEST(Audit, FindsEachPlantedFaultAndNothingElse) {
  Planted sound("");
  EXPECT_THAT(broken_rules(sound), testing::IsEmpty());
  for (const char* rule :
       {"applied_is_finite", "skip_changes_nothing", "scale_in_bounds", "same_scale_both_ways",
        "overflow_never_raises", "bad_loss_keeps_scale", "no_endless_skipping", "no_false_failure",
        "finds_a_scale", "failed_is_final", "resume_is_exact", "only_a_skip_lowers"}) {
    Planted faulty(rule);
    EXPECT_THAT(broken_rules(faulty), testing::ElementsAre(rule));
  }
}

TEST(Audit, ACounterexampleIsAShortStoryThatItsSeedRepeats) {
  Planted faulty("bad_loss_keeps_scale");
  const auto story = [&] { return audit(faulty, 5)[5].counterexample.value_or(""); };
  EXPECT_THAT(story(),
              testing::MatchesRegex(
                  "Step 1: a finite loss, and a gradient of 0.0938 [^\n]*\n"
                  "Step 2: an? (NaN|Inf) loss, and an? (NaN|Inf) gradient.\n"
                  "At step 2, the loss was not finite, yet the scale went from 65536 to 32768."));
  EXPECT_EQ(story(), story());
}

struct Ours {
  static Promises promises() { return promises_of({}); }
  [[nodiscard]] double scale() const { return scaler.scale(); }
  [[nodiscard]] std::string save() const { return scaler.checkpoint(); }
  void load(const std::string& saved) { scaler.restore(saved); }

  std::optional<float> step(float loss, float gradient) {
    const Tensor tensor{&gradient, 1};
    const Decision decision = scaler.step(loss, {&tensor, 1});
    return decision.apply() ? std::optional(gradient * decision.multiplier) : std::nullopt;
  }

  Scaler scaler{{}, nullptr};
};

TEST(Audit, FindsNothingInOurs) {
  SubjectOf<Ours> subject;
  for (const RuleResult& result : audit(subject)) {
    EXPECT_EQ(result.counterexample, std::nullopt) << result.name;
    EXPECT_EQ(result.cases == 0, result.name == "reports_tell_the_truth" ||
                                     result.name == "ranks_agree" || result.name == "rescue_ends")
        << result.name;
  }
}

}  // namespace
}  // namespace scalekeeper::properties
