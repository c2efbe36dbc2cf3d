// A stand-in for a training loop, so that a test reads as a list of batches and what they led to.
#pragma once

#include <gmock/gmock.h>

#include <cmath>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

#include "scalekeeper/properties/scenario.hpp"
#include "scalekeeper/scaler.hpp"

namespace scalekeeper {

using properties::Batch;
using properties::Gradient;
using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;
using testing::ThrowsMessage;

inline constexpr Batch healthy{};
inline constexpr Batch broken_forward{.loss = LossStatus::nan, .gradient = Gradient::nan};
inline constexpr Batch broken_backward{.gradient = Gradient::nan};

inline std::string read_data(const std::string& name) {
  std::ostringstream text;
  text << std::ifstream(SOURCE_DIR "/tests/data/" + name).rdbuf();
  return text.str();
}

// Not movable: the scaler's sink points into it.
struct Trainer {
  explicit Trainer(const Config& config = {})
      : scaler(config, [this](const Report& report) { reports.push_back(report); }) {}

  // `fp32_only` is the gradient of a parameter that is never held in fp16.
  Evidence evidence(const Batch& batch, double fp32_only = 0) const {
    const auto largest = static_cast<float>(batch.gradient_at(scaler.scale()) * scaler.scale());
    const bool sound = batch.gradient == Gradient::sound && std::isfinite(largest);
    std::vector<float> values{static_cast<float>(fp32_only * scaler.scale()), largest,
                              sound ? largest / 2 : 0};
    const Tensor tensor{values.data(), values.size(), DType::fp32, "layer.weight"};
    const Evidence measured = scaler.measure(batch.loss_value(), {&tensor, 1});
    return batch.route == properties::Route::flag
               ? Evidence::of_flag(measured.findings.census.offenders() > 0)
               : measured;
  }

  // Returns how many steps were skipped.
  int run(int steps, const Batch& batch = healthy, double fp32_only = 0) {
    int skipped = 0;
    for (int step = 0; step < steps; ++step)
      skipped += scaler.step(evidence(batch, fp32_only)).apply() ? 0 : 1;
    return skipped;
  }

  [[nodiscard]] int exponent() const { return std::ilogb(scaler.scale()); }

  // The messages since the last call.
  std::vector<std::string> said(Severity least = Severity::info) {
    std::vector<std::string> messages;
    for (const Report& report : reports) {
      if (report.severity() >= least) messages.push_back(report.message());
    }
    reports.clear();
    return messages;
  }

  std::vector<Report> reports;
  Scaler scaler;
};

}  // namespace scalekeeper
