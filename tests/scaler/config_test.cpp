#include "tests/scaler/trainer.hpp"

namespace scalekeeper {
namespace {

TEST(Config, AnErrorNamesTheKeyTheValueAndTheRule) {
  const std::vector<std::pair<Config, const char*>> cases{
      {{.init_scale = 0}, "init_scale is 0, but must be between 2^-126 and 2^126"},
      {{.init_scale = NAN}, "init_scale is nan, but must be between"},
      {{.init_scale = 0x1p40}, "init_scale is 1099511627776, but must be between min_scale"},
      {{.min_scale = -1}, "min_scale is -1, but must be between"},
      {{.max_scale = INFINITY}, "max_scale is inf, but must be between"},
      {{.min_scale = 8, .max_scale = 4}, "min_scale is 8, but must be at most max_scale (4)"},
      {{.min_scale = 5, .max_scale = 7},
       "min_scale is 5, but must be at most max_scale (7), with a power of two"},
      {{.patience = 0}, "patience is 0, but must be from 1 to"},
      {{.patience = 1LL << 32}, "patience is 4294967296, but must be from 1 to"},
      {{.max_norm = 0}, "max_norm is 0, but must be above 0"},
      {{.max_norm = NAN}, "max_norm is nan, but must be above 0"},
      {{.growth_factor = 1}, "growth_factor is 1, but must be finite and above 1"},
      {{.backoff_factor = 2}, "backoff_factor is 2, but must be above 0 and below 1"},
      {{.backoff_factor = 0}, "backoff_factor is 0, but must be above 0 and below 1"},
      {{.growth_interval = 0}, "growth_interval is 0, but must be from 1 to"},
      {{.hysteresis = 0}, "hysteresis is 0, but must be from 1 to"},
      {{.scaling = Scaling::none, .init_scale = 2}, "init_scale is 2, but must be unset"},
      {{.scaling = Scaling::fixed, .hysteresis = 2}, "hysteresis is 2, but must be unset unless"}};
  for (const auto& each : cases) {
    EXPECT_THAT([&] { Scaler{each.first}; }, ThrowsMessage<ConfigError>(HasSubstr(each.second)));
  }
}

TEST(Config, ScalesRoundToTheNearestBoundsInwardAndFactorsAwayFromOne) {
  Trainer trainer({.init_scale = 1000,
                   .min_scale = 3,
                   .max_scale = 5000,
                   .growth_factor = 1.1,
                   .backoff_factor = 0.4});
  EXPECT_THAT(trainer.said(Severity::warning),
              ElementsAre("min_scale is 3, which is not a power of two; using 4",
                          "max_scale is 5000, which is not a power of two; using 4096",
                          "init_scale is 1000, which is not a power of two; using 1024",
                          "growth_factor is 1.1, which is not a power of two; using 2",
                          "backoff_factor is 0.4, which is not a power of two; using 0.25"));
  trainer.run(1, broken_backward);
  EXPECT_EQ(trainer.scaler.scale(), 256);
}

TEST(Config, TheDefaultStartGivesWayToTheBounds) {
  EXPECT_EQ(Scaler().scale(), 65536);
  EXPECT_EQ(Scaler({.max_scale = 1024}).scale(), 1024);
  EXPECT_EQ(Scaler({.scaling = Scaling::none}).scale(), 1);
}

TEST(Config, AnyClassicKeySelectsTheClassicEstimator) {
  for (const Config& config :
       {Config{.growth_factor = 2}, Config{.backoff_factor = 0.5}, Config{.growth_interval = 2000},
        Config{.hysteresis = 1}, Config{.consecutive_hysteresis = false}}) {
    Trainer trainer(config);
    trainer.run(1, broken_backward);
    EXPECT_EQ(trainer.exponent(), 15);
  }
}

}  // namespace
}  // namespace scalekeeper
