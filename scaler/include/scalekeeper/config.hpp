#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace scalekeeper {

// How many optimizers may share one scaler.
inline constexpr std::uint32_t max_optimizers = 64;

enum class Scaling : std::uint8_t {
  dynamic,  // fp16: the scale is searched for and tracked.
  fixed,    // The scale stays at `init_scale`.
  none,     // bf16 and fp32: steps are checked, skipped and reported, with no scale.
};

enum class OnFailure : std::uint8_t {
  raise,            // Throw TrainingFailed.
  return_decision,  // Return Action::failed, which the caller must then look for.
};

// Whose names for the settings appear in messages.
enum class Vocabulary : std::uint8_t { native, deepspeed };

// Scales and factors are powers of two, so that unscaling is exact. Others are rounded, with a
// notice: scales to the nearest, bounds inward, and factors away from 1.
struct Config {
  Scaling scaling = Scaling::dynamic;
  std::optional<double> init_scale{};  // 2^16, or the nearest bound.
  std::optional<double> min_scale{};   // 2^-16. Summed losses need a scale below 1.
  std::optional<double> max_scale{};   // 2^32.
  std::int64_t patience = 32;          // Skips that no scale can cure, before the run fails.
  std::optional<double> max_norm{};    // Clip the gradients' L2 norm to this.

  // Setting any of these selects the classic estimator in place of the measured one.
  std::optional<double> growth_factor{};          // 2.
  std::optional<double> backoff_factor{};         // 0.5.
  std::optional<std::int64_t> growth_interval{};  // 2000 applied steps.
  std::optional<std::int64_t> hysteresis{};       // 1: the first overflow lowers the scale.
  std::optional<bool> consecutive_hysteresis{};   // false: only growth refills hysteresis.

  OnFailure on_failure = OnFailure::raise;
  Vocabulary vocabulary = Vocabulary::native;
};

// Names the key, the value and the rule that it breaks.
class ConfigError : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

// Throws ConfigError if a scaler would. Otherwise returns the notices that it would give.
std::vector<std::string> validate(const Config& config);

}  // namespace scalekeeper
