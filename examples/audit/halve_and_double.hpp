// A loss scaler as people write it by hand. The audit finds three faults in it.
#pragma once

#include <cmath>
#include <optional>

class HalveAndDouble {
 public:
  [[nodiscard]] double scale() const { return scale_; }

  // The gradient for the optimizer, or nothing to skip the step.
  std::optional<float> step(float /*loss*/, float scaled_gradient) {
    if (!std::isfinite(scaled_gradient)) {
      scale_ = std::fmax(scale_ / 2, 1.0F / 1024);
      clean_steps_ = 0;
      return std::nullopt;
    }
    const float gradient = scaled_gradient / scale_;
    if (++clean_steps_ % 2000 == 0) scale_ *= 2;
    return gradient;
  }

 private:
  float scale_ = 65536;
  int clean_steps_ = 0;
};
