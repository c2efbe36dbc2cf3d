// Magnitudes as integer logarithms, so that the host and the GPU decide alike.
#pragma once

#include <cstdint>
#include <cstring>

#include "scalekeeper/host_device.hpp"
#include "scaler/policy.hpp"

namespace scalekeeper::estimators {

inline constexpr Level no_level = -1024 * octave;
inline constexpr std::int32_t no_exponent = exponent_limit + 1;
inline constexpr Level fp16_limit = 16 * octave;
// With the largest gradient below this, a fair share of the others round to zero.
inline constexpr Level flushing_level = -12 * octave;

// A float's bits are a piecewise linear logarithm of it, never more than 0.09 octaves too low.
SCALEKEEPER_HD inline Level level_of(float magnitude) {
  std::int32_t bits = 0;
  ::memcpy(&bits, &magnitude, sizeof bits);
  return magnitude > 0 ? (bits >> 11) - (127 * octave) : no_level;
}

// Rounds down.
SCALEKEEPER_HD constexpr std::int32_t octaves_in(Level level) { return level >> 12; }

}  // namespace scalekeeper::estimators
