// Made-up training runs, in which what a scaler sees depends on the scale that it chose.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "scalekeeper/properties/choose.hpp"

namespace scalekeeper::properties {

// Picks `length` steps in a row out of every `period`. A period of 0 picks none.
struct Rhythm {
  int period = 0;
  int length = 1;
  bool random = false;  // The same share of steps, at random times.

  bool operator==(const Rhythm&) const = default;
};

// A stretch of training. Magnitudes are base-2 logarithms, and distances are octaves.
struct Phase {
  int steps = 2000;
  int level = -6;  // Of the largest gradient, at the first step.
  int drift = 0;   // By the last step.
  int noise = 3;   // The standard deviation from batch to batch, in tenths of an octave.
  int unseen = 0;  // An activation's gradient is this much larger.
  Rhythm other_task{};
  int other_offset = 0;
  Rhythm zeros{};
  std::optional<int> fp32_level{};  // Of a gradient that never passes through fp16.
  int fp32_drift = 0;
  Rhythm incurable{};     // Batches whose gradients are NaN at any scale.
  bool nan_loss = false;  // Their loss is NaN too.

  bool operator==(const Phase&) const = default;
};

struct Workload {
  std::vector<Phase> phases{};
  std::uint64_t seed = 0;  // Of the noise and the random rhythms.
};

// One step's true gradients.
struct Load {
  double largest = 0;  // NaN for an incurable batch.
  double unseen = 1;   // A factor.
  double fp32_only = 0;
  bool nan_loss = false;
};

std::vector<Load> loads_of(const Workload& workload);

// Any workload of 2,000 steps or more that `no_regret` covers.
Workload generate_workload(Choose& choose);

// Covered workloads that are one step simpler, boldest first.
std::vector<Workload> simpler(const Workload& workload);

// C++ that builds the workload, to paste into a test.
std::string to_source(const Workload& workload);

}  // namespace scalekeeper::properties
