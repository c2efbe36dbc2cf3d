#include "scaler/policy.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

namespace scalekeeper {
namespace {

[[noreturn]] void refuse(const char* key, const auto& value, std::string_view rule) {
  throw ConfigError(fmt::format("{} is {}, but must be {}", key, value, rule));
}

std::int32_t floor_exponent(double value) { return std::ilogb(value); }

std::int32_t ceil_exponent(double value) {
  return floor_exponent(value) + (std::ldexp(1, floor_exponent(value)) == value ? 0 : 1);
}

void require_scale(const char* key, double value) {
  if (!(value >= std::ldexp(1, -exponent_limit) && value <= std::ldexp(1, exponent_limit))) {
    refuse(key, value,
           "between 2^-126 and 2^126, so that it and its reciprocal are normal in fp32");
  }
}

std::int32_t count(const char* key, std::int64_t value) {
  if (value < 1 || value > count_limit)
    refuse(key, value, fmt::format("from 1 to {}", count_limit));
  return static_cast<std::int32_t>(value);
}

class Resolver {
 public:
  Resolver(const Config& config, std::vector<std::string>& notices)
      : config_(config), notices_(notices) {}

  Policy resolve() {
    policy_.scaling = config_.scaling;
    policy_.patience = count("patience", config_.patience);
    if (config_.max_norm) {
      if (!(*config_.max_norm > 0)) {
        refuse("max_norm", *config_.max_norm, "above 0; leave it unset to turn clipping off");
      }
      policy_.max_norm = *config_.max_norm;
    }
    resolve_bounds();
    resolve_start();
    resolve_classic();
    return policy_;
  }

 private:
  [[nodiscard]] const char* key(const char* native, const char* deepspeed) const {
    return config_.vocabulary == Vocabulary::deepspeed ? deepspeed : native;
  }

  // Whether a setting of the dynamic scale is given. Elsewhere it would do nothing.
  bool given(const char* key, const auto& value) const {
    if (value && config_.scaling != Scaling::dynamic) {
      refuse(key, *value, "unset unless scaling is dynamic, as it would have no effect");
    }
    return value.has_value();
  }

  std::int32_t rounded(const char* key, double value, std::int32_t exponent) {
    if (std::ldexp(1, exponent) != value) {
      notices_.push_back(fmt::format("{} is {}, which is not a power of two; using {}", key, value,
                                     std::ldexp(1, exponent)));
    }
    return exponent;
  }

  void resolve_bounds() {
    const char* min_key = key("min_scale", "min_loss_scale");
    if (given(min_key, config_.min_scale)) {
      require_scale(min_key, *config_.min_scale);
      policy_.min_exponent =
          rounded(min_key, *config_.min_scale, ceil_exponent(*config_.min_scale));
    }
    if (given("max_scale", config_.max_scale)) {
      require_scale("max_scale", *config_.max_scale);
      policy_.max_exponent =
          rounded("max_scale", *config_.max_scale, floor_exponent(*config_.max_scale));
    }
    if (policy_.min_exponent > policy_.max_exponent) {
      refuse(min_key, min_scale(),
             fmt::format("at most max_scale ({}), with a power of two between them", max_scale()));
    }
  }

  void resolve_start() {
    const bool dynamic = config_.scaling == Scaling::dynamic;
    const char* name = key("init_scale", dynamic ? "2^initial_scale_power" : "loss_scale");
    if (config_.scaling == Scaling::none) {
      if (config_.init_scale) refuse(name, *config_.init_scale, "unset when scaling is none");
      policy_.init_exponent = 0;
    } else if (config_.init_scale) {
      const double start = *config_.init_scale;
      policy_.init_exponent = nearest_exponent(name, start);
      if (dynamic && (start < min_scale() || start > max_scale())) {
        refuse(name, start,
               fmt::format("between {} ({}) and max_scale ({})", key("min_scale", "min_loss_scale"),
                           min_scale(), max_scale()));
      }
    }
    if (!dynamic) policy_.min_exponent = policy_.max_exponent = policy_.init_exponent;
    policy_.init_exponent =
        std::clamp(policy_.init_exponent, policy_.min_exponent, policy_.max_exponent);
    if (config_.init_scale) rounded(name, *config_.init_scale, policy_.init_exponent);
  }

  void resolve_classic() {
    bool classic = false;
    const auto selects = [&](const char* name, const auto& value) {
      return given(name, value) && (classic = true);
    };
    if (selects("growth_factor", config_.growth_factor)) {
      const double factor = *config_.growth_factor;
      if (!(factor > 1 && std::isfinite(factor))) {
        refuse("growth_factor", factor, "finite and above 1; use 2 to double the scale");
      }
      policy_.growth_octaves = rounded("growth_factor", factor, ceil_exponent(factor));
    }
    if (selects("backoff_factor", config_.backoff_factor)) {
      const double factor = *config_.backoff_factor;
      if (!(factor > 0 && factor < 1)) {
        refuse("backoff_factor", factor,
               "above 0 and below 1; use 0.5 to halve the scale on overflow");
      }
      policy_.backoff_octaves = -rounded("backoff_factor", factor, floor_exponent(factor));
    }
    if (const char* name = key("growth_interval", "loss_scale_window");
        selects(name, config_.growth_interval)) {
      policy_.growth_interval = count(name, *config_.growth_interval);
    }
    if (selects("hysteresis", config_.hysteresis)) {
      policy_.hysteresis = count("hysteresis", *config_.hysteresis);
    }
    if (selects("consecutive_hysteresis", config_.consecutive_hysteresis)) {
      policy_.consecutive_hysteresis = *config_.consecutive_hysteresis;
    }
    policy_.measured = !classic;
    // The classic rule leaves a scale alone for one interval only, and must be able to settle.
    policy_.settle_steps = std::min(policy_.settle_steps, policy_.growth_interval);
  }

  [[nodiscard]] double min_scale() const {
    return config_.min_scale.value_or(std::ldexp(1, policy_.min_exponent));
  }

  [[nodiscard]] double max_scale() const {
    return config_.max_scale.value_or(std::ldexp(1, policy_.max_exponent));
  }

  const Config& config_;
  std::vector<std::string>& notices_;
  Policy policy_;
};

}  // namespace

std::int32_t nearest_exponent(const char* key, double scale) {
  require_scale(key, scale);
  return static_cast<std::int32_t>(std::lround(std::log2(scale)));
}

Policy resolve(const Config& config, std::vector<std::string>& notices) {
  return Resolver(config, notices).resolve();
}

std::vector<std::string> validate(const Config& config) {
  std::vector<std::string> notices;
  resolve(config, notices);
  return notices;
}

}  // namespace scalekeeper
