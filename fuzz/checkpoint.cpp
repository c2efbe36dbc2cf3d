// Any text is refused and changes nothing, or restores a scaler that goes on safely and exactly.
#include <cmath>

#include "fuzz/target.hpp"
#include "properties/seal.hpp"
#include "scalekeeper/scaler.hpp"

namespace scalekeeper::fuzz {
namespace {

// Returns the checkpoint after a mix of steps.
std::string go_on(Scaler& scaler) {
  if (scaler.in_step()) scaler.update();
  for (const float peak : {1e4F, INFINITY, 1e-9F, 9e4F, INFINITY, INFINITY, 0.0F, 1.0F}) {
    const float scale = scaler.scale();
    const bool failed = scaler.state() == State::failed;
    const Decision decision =
        scaler.step(Evidence::of(2, {.sum_squares = peak, .max_abs = peak, .first = {}}));
    require(!decision.apply() || (std::isfinite(peak) && decision.multiplier == 1 / scale),
            "applied_is_finite, same_scale_both_ways");
    require(std::isfinite(peak) || scaler.scale() <= scale, "overflow_never_raises");
    require(scaler.scale() >= 0x1p-16 && scaler.scale() <= 0x1p32, "scale_in_bounds");
    require(!failed || decision.action == Action::failed, "failed_is_final");
  }
  return scaler.checkpoint();
}

void try_restoring(const std::string& text, Config config) {
  config.on_failure = OnFailure::return_decision;
  const auto sink = [](const Report& report) { require_plain(report.message()); };
  Scaler scaler(config, sink);
  const std::string fresh = scaler.checkpoint();
  try {
    scaler.restore(text);
  } catch (const CheckpointError& error) {
    require_plain(error.what());
    require(scaler.checkpoint() == fresh, "a refused checkpoint changed the scaler");
    return;
  }
  Scaler twin(config, sink);
  twin.restore(scaler.checkpoint());
  const std::string later = go_on(scaler);
  require(go_on(twin) == later, "resume_is_exact");
  twin.restore(later);  // What a scaler saves, it can restore.
}

}  // namespace

void test_one(Bytes input) {
  const std::string text = text_of(input);
  try_restoring(text, {});
  // A fuzzer cannot guess a checksum.
  const auto shallow = [](int depth, auto /*event*/, auto& /*parsed*/) { return depth < 12; };
  const auto json = nlohmann::json::parse(text, shallow, /*allow_exceptions=*/false);
  if (!json.contains("state")) return;
  try_restoring(properties::sealed(json),
                std::array{Config{}, Config{.hysteresis = 2},
                           Config{.scaling = Scaling::none}}[input.size() % 3]);
}

}  // namespace scalekeeper::fuzz
