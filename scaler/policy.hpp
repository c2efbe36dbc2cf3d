// A config, checked and turned into the integers that the machine and estimators work with.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "scalekeeper/config.hpp"

namespace scalekeeper {

// A scale is 2^exponent. Within these, it and its reciprocal are normal fp32 numbers.
inline constexpr std::int32_t exponent_limit = 126;
// The largest patience, hysteresis or growth interval, which leaves room to count in 32 bits.
inline constexpr std::int32_t count_limit = 1'000'000'000;

// A base-2 logarithm, in 4096ths of an octave. Integers make the host and the GPU decide alike.
using Level = std::int32_t;
inline constexpr Level octave = 4096;

// The measured estimator's three fitted constants. bench/cross_validate.cpp varies them.
struct Tuning {
  Level margin = 7 * octave / 4;  // Between the largest gradient of late and the expected overflow.
  Level decay = 3;                // Of that gradient, each step: an octave in about 1,400 steps.
  std::int32_t recurrence = 128;  // An overflow within this many steps of the last has recurred.
};

struct Policy {
  Scaling scaling = Scaling::dynamic;
  bool measured = true;  // Which estimator.
  bool consecutive_hysteresis = false;
  std::int32_t init_exponent = 16;
  std::int32_t min_exponent = -16;
  std::int32_t max_exponent = 32;
  std::int32_t patience = 32;
  std::int32_t hysteresis = 1;
  std::int32_t growth_interval = 2000;
  std::int32_t growth_octaves = 1;
  std::int32_t backoff_octaves = 1;
  std::int32_t settle_steps = 20;   // Applied steps at one scale that end a search.
  std::int32_t excuse_steps = 100;  // How long a bad loss with finite gradients is remembered.
  std::int32_t max_repairs = 256;   // Room for several in each layer of a deep model.
  double max_norm = 0;              // 0: no clipping.
  Tuning tuning{};
};

// Throws ConfigError. Appends a notice for each value that was rounded.
Policy resolve(const Config& config, std::vector<std::string>& notices);

// The exponent of the power of two nearest to `scale`. Throws ConfigError, naming `key`.
std::int32_t nearest_exponent(const char* key, double scale);

}  // namespace scalekeeper
