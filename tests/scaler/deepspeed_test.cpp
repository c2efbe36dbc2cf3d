#include "scalekeeper/deepspeed.hpp"

#include "tests/scaler/trainer.hpp"

namespace scalekeeper {
namespace {

DeepSpeedConfig fp16(const std::string& keys) {
  return read_deepspeed_config(R"({"fp16": {"enabled": true, )" + keys + "}}");
}

TEST(DeepSpeed, AConfigLoadsAsPeopleTypeIt) {
  const auto [config, notices] = read_deepspeed_config("\xef\xbb\xbf" + std::string(R"({
    "train_batch_size": "auto",  # filled in later, "by" the trainer
    "optimizer": {"type": "AdamW", "params": {"betas": [0.9, 0.999,], "note": "a // b, } \" #"}},
    "bf16": {"enabled": false}, /* not on
      this card */
    "fp16": {
      "enabled": "true", "auto_cast": false, "loss_scale": 0.0, "initial_scale_power": 12,
      "loss_scale_window": 5e2, "hysteresis": "auto", "min_loss_scale": "0.25",  // below 1
    },
  })"));
  EXPECT_EQ(config.scaling, Scaling::dynamic);
  EXPECT_EQ(config.init_scale, 4096);
  EXPECT_EQ(config.growth_interval, 500);
  EXPECT_EQ(config.hysteresis, 2);
  EXPECT_EQ(config.min_scale, 0.25);
  EXPECT_THAT(notices, IsEmpty());
}

TEST(DeepSpeed, OnlyTheClassicKeysSelectTheClassicRuleWithDeepSpeedsDefaults) {
  EXPECT_EQ(fp16(R"("initial_scale_power": 40)").config.growth_interval, std::nullopt);
  EXPECT_EQ(fp16(R"("consecutive_hysteresis": true)").config.growth_interval, 1000);
}

TEST(DeepSpeed, AStaticScaleSaysWhichKeysItMakesIdle) {
  const auto [config, notices] = fp16(R"("loss_scale": 128, "hysteresis": 2)");
  EXPECT_EQ(config.scaling, Scaling::fixed);
  EXPECT_EQ(Scaler(config).scale(), 128);
  EXPECT_THAT(notices, ElementsAre("fp16.hysteresis has no effect, as fp16.loss_scale is not 0"));
}

TEST(DeepSpeed, WithoutFp16ThereIsNoScale) {
  for (const char* text :
       {"{}", R"({"bf16": {"enabled": true}})", R"({"bfloat16": {"enabled": true}})",
        R"({"fp16": {"enabled": "auto", "loss_scale": 0}})"}) {
    EXPECT_EQ(read_deepspeed_config(text).config.scaling, Scaling::none) << text;
  }
  EXPECT_THAT(read_deepspeed_config(R"({"fp16": {"enabled": "auto"}})").notices,
              ElementsAre(HasSubstr("means false")));
  EXPECT_THAT(
      read_deepspeed_config(
          R"({"bf16": {"enabled": true, "check_grad_overflow": false}, "communication_data_type": "FP32"})")
          .notices,
      ElementsAre(HasSubstr("never switches off")));
}

TEST(DeepSpeed, AnErrorNamesTheKeyOrTheLine) {
  const std::vector<std::pair<std::string, const char*>> cases{
      {R"({"fp16": {"loss_scale_widow": 1}})", "\"fp16.loss_scale_widow\" is not a known key"},
      {R"({"bf16": {"enable": true}})", "\"bf16.enable\" is not a known key"},
      {R"({"fp16": true})", "fp16 is true, but must be an object"},
      {R"({"fp16": {"enabled": "yes please"}})",
       "fp16.enabled is \"yes please\", but must be true or false"},
      {R"({"fp16": {"enabled": true}, "bf16": {"enabled": true}})", "only one may be"},
      {R"({"fp16": {"enabled": true, "loss_scale": -1}})",
       "fp16.loss_scale is -1, but must be 0 for"},
      {R"({"fp16": {"enabled": true, "loss_scale": true}})",
       "fp16.loss_scale is true, but must be a number"},
      {R"({"fp16": {"enabled": true, "hysteresis": 1.5}})",
       "fp16.hysteresis is 1.5, but must be a whole number"},
      {R"({"fp16": {"enabled": true, "loss_scale_window": 0}})",
       "loss_scale_window is 0, but must be from 1"},
      {R"({"fp16": {"enabled": true, "initial_scale_power": 200}})",
       "initial_scale_power is 200, but must be from"},
      {R"({"fp16": {"enabled": true, "initial_scale_power": 2, "min_loss_scale": 64}})",
       "between min_loss_scale (64)"},
      {R"({"communication_data_type": "auto"})",
       "communication_data_type is \"auto\", but must be fp16, bf16 or fp32"},
      {R"({"fp16": {}, "fp16": {}})", "\"fp16\" appears twice"},
      {"{\n/* a\ncomment */ \"fp16\" {}}", "line 3"},
      {"[]", "must be a JSON object"},
      {std::string(100, '['), "deeper than the limit"},
      {std::string(2'000'000, ' '), "larger than the limit"}};
  for (const auto& each : cases) {
    EXPECT_THAT([&] { (void)read_deepspeed_config(each.first); },
                ThrowsMessage<ConfigError>(HasSubstr(each.second)));
  }
}

}  // namespace
}  // namespace scalekeeper
