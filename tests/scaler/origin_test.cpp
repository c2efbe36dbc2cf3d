#include "scalekeeper/origin.hpp"

#include <array>
#include <cstdint>

#include "trainer.hpp"

namespace scalekeeper {
namespace {

Origin overflow() {
  Origin origin;
  origin.module = "encoder.2.wo";
  origin.operation = "aten.mm";
  origin.source = "t5.py:12";
  origin.kind = Origin::Kind::overflow;
  origin.magnitude = 81234;
  return origin;
}

TEST(Origin, IsToldWithItsPlaceMagnitudeAndRank) {
  Origin origin = overflow();
  origin.rank = 3;
  EXPECT_EQ(origin.message(),
            "The forward pass overflowed in \"encoder.2.wo\" (aten.mm at t5.py:12) on rank 3: "
            "values reach 81234, and fp16 ends at 65504.");
}

TEST(Origin, OffersARescueOnlyWhereFp32Helps) {
  Origin origin = overflow();
  EXPECT_THAT(origin.advice(), Not(HasSubstr("rescue")));
  origin.rescue = Origin::Rescue::possible;
  EXPECT_THAT(origin.advice(), HasSubstr("rescue=True"));
  origin.magnitude = 1e40;
  EXPECT_THAT(origin.advice(), Not(HasSubstr("rescue")));
}

TEST(Origin, OfBf16DoesNotMentionFp16) {
  Origin origin = overflow();
  origin.dtype = DType::bf16;
  EXPECT_THAT(origin.message() + origin.advice(), Not(HasSubstr("fp16")));
}

TEST(Origin, NamesStayOnOneLineOfText) {
  Origin origin = overflow();
  origin.module = origin.source = origin.operation = "a\n\x1b[2Jb";
  const std::array modules{*origin.module};
  EXPECT_THAT(rescue_message(1, origin, modules),
              AllOf(Not(HasSubstr("\n")), Not(HasSubstr("\x1b"))));
}

TEST(Origin, IsTheFirstNamedTensorThatIsNotFinite) {
  std::uint16_t one = 0x3C00;
  std::uint16_t inf = 0x7C00;
  std::uint16_t nan = 0x7E00;
  const std::array<Tensor, 3> tensors{{{&one, 1, DType::fp16, "first"},
                                       {&inf, 1, DType::fp16, "second"},
                                       {&nan, 1, DType::fp16, "third"}}};
  EXPECT_EQ(first_not_finite(Tensors(tensors).first(1)), std::nullopt);
  EXPECT_EQ(first_not_finite(tensors).value_or(Origin{}).message(),
            "The forward pass overflowed in \"second\".");
  const Origin last =
      first_not_finite(Tensors(tensors).last(1), Origin::Phase::backward).value_or(overflow());
  EXPECT_EQ(last.kind, Origin::Kind::invalid);
  EXPECT_THAT(last.message(), AllOf(HasSubstr("backward"), HasSubstr("\"third\"")));
}

TEST(Origin, IsNotSoughtForARoutineOverflow) {
  int calls = 0;
  Trainer trainer;
  trainer.scaler.find_origins_with([&] {
    ++calls;
    return overflow();
  });
  trainer.run(30);
  EXPECT_EQ(trainer.run(1, broken_backward), 1);
  EXPECT_EQ(calls, 0);
}

TEST(Origin, IsInTheReportsOfIncurableSkipsAndInTheFailure) {
  Trainer trainer({.patience = 3});
  trainer.scaler.find_origins_with(overflow);
  trainer.scaler.reconfigure({.patience = 4});
  trainer.run(30);
  trainer.reports.clear();
  EXPECT_THAT([&] { trainer.run(100, broken_forward); },
              ThrowsMessage<TrainingFailed>(HasSubstr(overflow().message())));
  EXPECT_EQ(trainer.reports.front().origin, overflow());
  EXPECT_EQ(trainer.reports.back().origin, overflow());
}

TEST(Origin, ThatWasSoughtInVainIsToldToo) {
  Trainer trainer({.patience = 3});
  trainer.scaler.find_origins_with([] { return std::nullopt; });
  EXPECT_THAT([&] { trainer.run(100, broken_forward); },
              ThrowsMessage<TrainingFailed>(HasSubstr("No origin was found")));
}

}  // namespace
}  // namespace scalekeeper
