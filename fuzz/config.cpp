// Any numbers in a Config are refused with a ConfigError, or give a scaler that keeps the rules.
#include <fuzzer/FuzzedDataProvider.h>

#include <bit>
#include <cmath>

#include "fuzz/rules.hpp"

void scalekeeper::fuzz::test_one(Bytes input) {
  FuzzedDataProvider data(input.data(), input.size());
  Config config;
  config.scaling = data.PickValueInArray({Scaling::dynamic, Scaling::fixed, Scaling::none});
  for (auto* field : {&config.init_scale, &config.min_scale, &config.max_scale, &config.max_norm,
                      &config.growth_factor, &config.backoff_factor}) {
    if (data.ConsumeBool()) *field = std::bit_cast<double>(data.ConsumeIntegral<std::uint64_t>());
  }
  for (auto* field : {&config.growth_interval, &config.hysteresis}) {
    if (data.ConsumeBool())
      *field = data.ConsumeIntegral<std::int64_t>() >> data.ConsumeIntegralInRange(0, 63);
  }
  if (data.ConsumeBool()) config.patience = data.ConsumeIntegral<std::int32_t>();
  try {
    require_usable(config);
  } catch (const ConfigError& error) {
    require(std::string_view(error.what()).find("but must be") != std::string_view::npos,
            error.what());
  }
}
