// The classic estimator against scale sequences recorded from the real scalers.
#include <nlohmann/json.hpp>

#include "scalekeeper/deepspeed.hpp"
#include "tests/scaler/trainer.hpp"

namespace scalekeeper {
namespace {

using Json = nlohmann::json;

void expect_reproduced(const char* file, int runs, Config (*translate)(const Json&)) {
  std::istringstream lines(read_data(file));
  int number = 0;
  for (std::string line; std::getline(lines, line);) {
    const Json run = Json::parse(line);
    Config config = translate(run["config"]);
    config.max_scale = 0x1p126;
    config.patience = 1000;
    Scaler scaler(config, nullptr);
    std::vector<double> scales;
    for (const char flag :
         run["overflow"].get<std::string>().substr(0, run["scale_after"].size())) {
      EXPECT_EQ(scaler.step(Evidence::of_flag(flag == '1')).apply(), flag == '0');
      scales.push_back(scaler.scale());
    }
    ++number;
    EXPECT_EQ(scales, run["scale_after"].get<std::vector<double>>()) << file << ':' << number;
  }
  EXPECT_EQ(number, runs);
}

Config with_factors(const Json& peer, double init_scale, double min_scale) {
  return {.init_scale = init_scale,
          .min_scale = min_scale,
          .growth_factor = peer["growth_factor"].get<double>(),
          .backoff_factor = peer["backoff_factor"].get<double>(),
          .growth_interval = peer["growth_interval"].get<int>(),
          .hysteresis = peer.value("hysteresis", 1)};
}

TEST(Classic, ReproducesPyTorch) {
  expect_reproduced("golden/torch.jsonl", 26, [](const Json& peer) {
    return with_factors(peer, peer["init_scale"], 0x1p-126);
  });
}

TEST(Classic, ReproducesMegatron) {
  expect_reproduced("golden/megatron.jsonl", 22, [](const Json& peer) {
    return with_factors(peer, peer["initial_scale"], peer["min_scale"]);
  });
}

TEST(Classic, ReproducesDeepSpeedFromItsOwnConfig) {
  expect_reproduced("golden/deepspeed.jsonl", 27, [](const Json& peer) {
    Json config{{"fp16", peer}};
    config["fp16"]["enabled"] = true;
    return read_deepspeed_config(config.dump()).config;
  });
}

TEST(Classic, ASkipForABadLossDoesNotRestartTheInterval) {
  Trainer trainer({.growth_interval = 4});
  trainer.run(3);
  trainer.run(1, broken_forward);
  EXPECT_EQ(trainer.exponent(), 16);
  trainer.run(1);
  EXPECT_EQ(trainer.exponent(), 17);
}

}  // namespace
}  // namespace scalekeeper
