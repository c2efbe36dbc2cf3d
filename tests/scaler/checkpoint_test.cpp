#include <nlohmann/json.hpp>

#include "properties/seal.hpp"
#include "tests/scaler/trainer.hpp"

namespace scalekeeper {
namespace {

using Json = nlohmann::json;

// Leaves a step open, with a skip that is still to be reported.
void train_a_while(Trainer& trainer) {
  trainer.run(3, {.level = 12});
  trainer.run(60);
  trainer.run(2, broken_backward);
  trainer.run(5, {.loss = LossStatus::inf});
  (void)trainer.scaler.check(1, trainer.evidence(broken_backward));
}

class Checkpoint : public testing::Test {
 protected:
  Checkpoint() {
    train_a_while(trainer);
    saved = trainer.scaler.checkpoint();
  }

  void expect_refused(const std::string& text, const char* words) {
    EXPECT_THAT([&] { trainer.scaler.restore(text); },
                ThrowsMessage<CheckpointError>(HasSubstr(words)))
        << text;
    EXPECT_EQ(trainer.scaler.checkpoint(), saved);
  }

  [[nodiscard]] std::string with(const char* pointer, const Json& value) const {
    Json json = Json::parse(saved);
    json[Json::json_pointer(pointer)] = value;
    return properties::sealed(json);
  }

  Trainer trainer;
  std::string saved;
};

TEST_F(Checkpoint, EveryTruncationIsRefused) {
  for (std::size_t size = 0; size < saved.size(); size += 7)
    expect_refused(saved.substr(0, size), "truncated");
}

TEST_F(Checkpoint, AChangedDigitIsRefused) {
  std::string corrupt = saved;
  corrupt[corrupt.find("\"steps\":70") + 9] = '1';
  expect_refused(corrupt, "checksum");
}

TEST_F(Checkpoint, ANewerVersionIsRefused) {
  expect_refused(with("/version", 3), "format version 3");
}

TEST_F(Checkpoint, OtherFilesAreRefused) {
  for (const std::string& text :
       {std::string("{\"scale\": 1}"), std::string("7"), std::string(100000, '[')}) {
    expect_refused(text, "not a scalekeeper checkpoint");
  }
  expect_refused(std::string(2'000'000, ' '), "larger than 1 MiB");
}

TEST_F(Checkpoint, ImpossibleValuesAreRefusedDespiteAGoodChecksum) {
  expect_refused(with("/state/machine/exponent", 127), "\"exponent\" is missing or out of range");
  expect_refused(with("/state/machine/exponent", 1.5), "\"exponent\"");
  expect_refused(with("/state/optimizers", 65), "\"optimizers\"");
  expect_refused(with("/state/steps", -1), "\"steps\"");
  expect_refused(with("/state/machine/cause", 1), "contradict");
  expect_refused(with("/state/machine/outcome", 0), "contradict");
}

TEST_F(Checkpoint, TheRestoringScalerKeepsItsConfig) {
  trainer.scaler.update();
  Trainer narrow({.min_scale = 0x1p20});
  narrow.scaler.restore(trainer.scaler.checkpoint());
  EXPECT_EQ(narrow.scaler.scale(), 0x1p20);
  EXPECT_THAT(narrow.said(), ElementsAre(HasSubstr("does not allow the earlier scale")));

  Trainer unscaled({.scaling = Scaling::none});
  unscaled.scaler.restore(saved);
  unscaled.scaler.update();
  EXPECT_EQ(unscaled.run(1), 0);
  EXPECT_EQ(unscaled.scaler.scale(), 1);
  EXPECT_EQ(unscaled.scaler.state(), State::stable);
}

TEST_F(Checkpoint, AFailureComesBackWithItsReportWhateverTheBytesOfTheName) {
  Scaler failed({.scaling = Scaling::none, .patience = 1, .on_failure = OnFailure::return_decision},
                nullptr);
  Evidence evidence = trainer.evidence(broken_forward);
  evidence.offender = TensorName("caf\xc3\xa9\xff");
  EXPECT_EQ(failed.step(evidence).action, Action::failed);
  Trainer restored;
  restored.scaler.restore(failed.checkpoint());
  EXPECT_THAT([&] { restored.run(1); },
              ThrowsMessage<TrainingFailed>(HasSubstr("\"caf\xc3\xa9\\xff\"")));
}

// This file never changes. A later format must still open it.
TEST_F(Checkpoint, OneOfFormatVersionOneOpensWhole) {
  const std::string stored = read_data("checkpoint_v1.json");
  Trainer restored;
  restored.scaler.restore(stored);
  EXPECT_EQ(restored.scaler.scale(), 2);
  EXPECT_EQ(restored.scaler.steps(), 70);
  restored.scaler.update();
  EXPECT_THAT(restored.said(),
              ElementsAre(HasSubstr("step 71, optimizer 1: skipped: the gradients have 1 NaN")));
}

TEST_F(Checkpoint, FormatOneKeepsWhatWasLearnedAndTrainsOn) {
  Trainer restored;
  restored.scaler.restore(read_data("checkpoint_v1.json"));
  const Json state = Json::parse(restored.scaler.checkpoint())["state"];
  EXPECT_EQ(state["measured"]["headroom"],
            Json({{"envelope", 51070}, {"limit", 65536}, {"proven", 18432}, {"samples", 1}}));
  EXPECT_EQ(state["measured"]["baseline"]["exponent"], 1);
  EXPECT_EQ(state["machine"]["descent_start"], 1);
  EXPECT_EQ(state["watches"][0]["skips"]["history"], 96);
  EXPECT_TRUE(restored.scaler.warns(Warning::loss_not_finite));
  restored.scaler.update();
  EXPECT_EQ(restored.run(100, {.level = 12}), 0);
}

TEST_F(Checkpoint, FormatOneWithAFieldMissingIsRefused) {
  Json stored = Json::parse(read_data("checkpoint_v1.json"));
  stored["state"]["measured"].erase("edge");
  expect_refused(properties::sealed(stored), "a field of format 1 is missing");
}

}  // namespace
}  // namespace scalekeeper
