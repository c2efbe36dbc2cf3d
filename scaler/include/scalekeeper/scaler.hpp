// The loss scaler, for gradients in host memory or measured by the caller.
//
//   scalekeeper::Scaler scaler({.max_norm = 1.0});
//   for (const Batch& batch : data) {
//     const float loss = model.forward(batch);
//     model.backward(scaler.scale());
//     const auto decision = scaler.step(loss, gradients);  // Throws TrainingFailed.
//     if (!decision.apply()) continue;
//     scalekeeper::cpu::multiply(gradients, decision.multiplier);
//     optimizer.step();
//   }
//
// A step is applied only if its gradients are finite after unscaling. An overflow lowers the scale,
// unless the loss shows that the forward pass is at fault. After `patience` skips that no scale can
// cure, the run fails and says why. An applied step may raise the scale, and never lowers it.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "scalekeeper/config.hpp"
#include "scalekeeper/decision.hpp"
#include "scalekeeper/evidence.hpp"
#include "scalekeeper/kernels.hpp"
#include "scalekeeper/report.hpp"

namespace scalekeeper {

namespace engine {
class StateStore;
}

// Not safe to call from several threads at once. A step allocates nothing, unless the sink does.
class Scaler {
 public:
  // Throws ConfigError.
  explicit Scaler(const Config& config = {}, ReportSink sink = log_to_stderr());
  Scaler(Scaler&& other) noexcept;
  Scaler& operator=(Scaler&& other) noexcept;
  Scaler(const Scaler&) = delete;
  Scaler& operator=(const Scaler&) = delete;
  ~Scaler();

  // What to multiply this step's loss by. It changes when the step ends.
  [[nodiscard]] float scale() const;

  // A whole step with one optimizer: check(), then update().
  Decision step(Loss loss, Tensors gradients);
  Decision step(const Evidence& evidence);

  // Takes the census of the gradients and writes nothing.
  [[nodiscard]] Evidence measure(Loss loss, Tensors gradients) const;
  // Takes the census and unscales, in one pass. The decision's multiplier then only clips.
  // Throws Fp16InPlace.
  [[nodiscard]] Evidence unscale(Loss loss, Tensors gradients) const;

  // With several optimizers, numbered from 0: check each at most once, then update.
  Decision check(std::uint32_t optimizer, const Evidence& evidence);
  void update();

  // Between steps: moves a dynamic scale to the nearest allowed one, and searches from there.
  void set_scale(double scale);
  // Between steps: says that the model was changed to cure the fault, so the skips that it caused
  // are forgiven. False if the run has failed, or has had too many repairs.
  bool repair();
  // Between steps: changes the settings and keeps the counters. Throws ConfigError.
  void reconfigure(const Config& config);
  // Starts afresh from another scaler's scale, and its count of clean steps since a change.
  void adopt(double scale, std::int32_t clean_steps);
  // As newly constructed.
  void reset();

  // Has the reports of incurable skips, and TrainingFailed, tell where the Inf or NaN arose.
  void find_origins_with(OriginFinder finder);

  // Every counter, as JSON. The config is not part of it: restore() keeps this scaler's.
  [[nodiscard]] std::string checkpoint() const;
  // Throws CheckpointError.
  void restore(std::string_view checkpoint);

  [[nodiscard]] std::pair<float, float> bounds() const;  // Of the scale, after rounding.
  [[nodiscard]] State state() const;
  [[nodiscard]] Cause cause() const;
  [[nodiscard]] bool in_step() const;  // Between a check and its update.
  [[nodiscard]] bool warns(Warning warning) const;
  [[nodiscard]] std::uint64_t steps() const;       // Completed, applied or not.
  [[nodiscard]] std::uint64_t skips() const;       // Checks that were not applied.
  [[nodiscard]] std::int32_t clean_steps() const;  // Toward the classic estimator's next growth.

 private:
  friend class engine::StateStore;
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace scalekeeper
