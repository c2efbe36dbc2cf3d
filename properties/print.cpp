// Scenarios as C++ and as prose.
#include <fmt/format.h>

#include <array>
#include <cmath>

#include "scalekeeper/properties/scenario.hpp"

namespace scalekeeper::properties {
namespace {

const char* named(auto value, std::initializer_list<const char*> names) {
  return names.begin()[static_cast<std::size_t>(value)];
}

// A designated initialiser that leaves out what has its default.
class Fields {
 public:
  Fields& add(bool differs, const char* name, const auto& value, const char* type = "") {
    if (differs) parts_.push_back(fmt::format(".{} = {}{}", name, type, value));
    return *this;
  }

  template <class T>
  Fields& add(const char* name, const std::optional<T>& value) {
    return add(value.has_value(), name, value.value_or(T{}));
  }

  [[nodiscard]] std::string text() const { return fmt::format("{{{}}}", fmt::join(parts_, ", ")); }

 private:
  std::vector<std::string> parts_;
};

std::string source_of(const Config& config) {
  return Fields()
      .add(config.scaling != Scaling::dynamic, "scaling",
           named(config.scaling, {"dynamic", "fixed", "none"}), "Scaling::")
      .add("init_scale", config.init_scale)
      .add("min_scale", config.min_scale)
      .add("max_scale", config.max_scale)
      .add(config.patience != Config{}.patience, "patience", config.patience)
      .add("max_norm", config.max_norm)
      .add("growth_factor", config.growth_factor)
      .add("backoff_factor", config.backoff_factor)
      .add("growth_interval", config.growth_interval)
      .add("hysteresis", config.hysteresis)
      .add("consecutive_hysteresis", config.consecutive_hysteresis)
      .add(config.on_failure != OnFailure::raise, "on_failure", "OnFailure::return_decision")
      .text();
}

std::string source_of(const Batch& batch) {
  const Batch plain;
  return "Batch" +
         Fields()
             .add(batch.loss != plain.loss, "loss",
                  named(batch.loss, {"unknown", "finite", "inf", "nan"}), "LossStatus::")
             .add(batch.gradient != plain.gradient, "gradient",
                  named(batch.gradient, {"sound", "zero", "inf", "nan", "huge"}), "Gradient::")
             .add(batch.level != plain.level, "level", batch.level)
             .add(batch.hidden != 0, "hidden", batch.hidden)
             .add(batch.optimizer != 0, "optimizer", batch.optimizer)
             .add(batch.route != plain.route, "route",
                  named(batch.route, {"census", "one_pass", "flag", "accumulated"}), "Route::")
             .add(batch.rank != 0, "rank", batch.rank)
             .add(batch.in_reduction, "in_reduction", true)
             .text();
}

std::string source_of(const Stretch& stretch) {
  std::vector<std::string> batches;
  for (const Batch& batch : stretch.batches) batches.push_back(source_of(batch));
  const char* aside = named(stretch.aside, {"nothing", "checkpoint", "checkpoint_mid_step", "reset",
                                            "set_scale", "misuse", "repair"});
  return Fields()
      .add(true, "times", stretch.times)
      .add(true, "batches", fmt::format("{{{}}}", fmt::join(batches, ", ")))
      .add(stretch.aside != Aside::nothing, "aside", aside, "Aside::")
      .add(stretch.aside == Aside::set_scale, "exponent", stretch.exponent)
      .text();
}

std::string story_of(const Batch& batch) {
  const std::string sound =
      fmt::format("a gradient of {:.3g} that overflows from a scale of 2^{}",
                  std::ldexp(1.5, batch.level), 16 - batch.level - batch.hidden);
  return fmt::format(
      "{} loss, and {}", named(batch.loss, {"no", "a finite", "an Inf", "a NaN"}),
      named(batch.gradient, {sound.c_str(), "a zero gradient", "an Inf gradient", "a NaN gradient",
                             "a gradient that is 3e38 once scaled"}));
}

}  // namespace

std::string to_source(const Scenario& scenario) {
  std::string script = "{";
  for (const Stretch& stretch : scenario.script)
    script += fmt::format("\n    {},", source_of(stretch));
  return "Scenario" + Fields()
                          .add(true, "config", source_of(scenario.config))
                          .add(true, "script", script + "}")
                          .add(scenario.ranks > 1, "ranks", scenario.ranks)
                          .add(scenario.ranks > 1, "layout",
                               named(scenario.layout, {"shards", "replicas"}), "Layout::")
                          .add(!scenario.communicate, "communicate", false)
                          .text();
}

std::string to_story(const Scenario& scenario) {
  std::string story;
  int step = 1;
  for (const Stretch& stretch : scenario.script) {
    if (stretch.aside != Aside::nothing) {
      story += fmt::format(
          "{}\n",
          named(stretch.aside, {"", "The scaler is saved, and a new one is restored from that.",
                                "The scaler is saved and restored within the next step.",
                                "The scaler is reset.", "The user sets the scale.",
                                "The user makes calls out of order.", "The model is repaired."}));
    }
    std::vector<std::string> batches;
    for (const Batch& batch : stretch.batches) batches.push_back(story_of(batch));
    story += stretch.times == 1 ? fmt::format("Step {}", step)
                                : fmt::format("Steps {} to {}", step, step + stretch.times - 1);
    story += fmt::format(": {}.\n", fmt::join(batches, "; "));
    step += stretch.times;
  }
  return story;
}

}  // namespace scalekeeper::properties
