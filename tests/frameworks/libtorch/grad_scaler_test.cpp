// LibTorch's headers take long to compile, so one program holds the tests and `replay`.

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <torch/optim/sgd.h>
#include <torch/serialize.h>

#include <array>
#include <cmath>
#include <cstdio>
#include <iostream>
#include <list>
#include <scalekeeper/torch.hpp>
#include <sstream>
#include <string>

namespace scalekeeper {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

// The scale doubles at every applied step, so a gradient at the wrong scale always shows.
const Config restless{.init_scale = 4, .patience = 2, .growth_interval = 1};

struct Sgd : torch::optim::SGD {
  explicit Sgd(std::vector<torch::Tensor> tensors) : SGD(std::move(tensors), 1.0) {}

  torch::Tensor step(LossClosure closure) override {
    if (std::exchange(throws, false)) throw std::runtime_error("out of memory");
    return SGD::step(std::move(closure));
  }

  bool throws = false;
};

// Four weights that start at 0, under SGD with a rate of 1.
struct Model {
  explicit Model(torch::Dtype dtype = torch::kFloat32)
      : weight(torch::zeros({4}, torch::dtype(dtype).requires_grad(true))) {}

  // Every weight gets this gradient.
  [[nodiscard]] torch::Tensor loss(double gradient, double value = 1) const {
    const torch::Tensor total = weight.to(torch::kFloat32).sum();
    total.register_hook([gradient](const torch::Tensor& upstream) { return upstream * gradient; });
    return total - total.detach() + value;
  }

  void backward(GradScaler& scaler, double gradient, double value = 1) const {
    scaler.scale(loss(gradient, value)).backward();
  }

  bool train(GradScaler& scaler, double gradient, double value = 1) {
    optimizer.zero_grad();
    backward(scaler, gradient, value);
    return finish(scaler);
  }

  bool finish(GradScaler& scaler) {
    const bool applied = scaler.step(optimizer);
    scaler.update();
    return applied;
  }

  [[nodiscard]] double value() const { return weight.mean().item<double>(); }

  torch::Tensor weight;
  Sgd optimizer{{weight}};
};

struct LibTorch : testing::Test {
  Model model;
  Model other;
  GradScaler scaler{restless, nullptr};
};

TEST_F(LibTorch, AnOverflowIsSkippedInEveryType) {
  for (const torch::Dtype dtype : {torch::kFloat32, torch::kBFloat16, torch::kFloat64}) {
    Model typed(dtype);
    EXPECT_TRUE(typed.train(scaler, 0.5));
    EXPECT_EQ(scaler.last_step().value_or(Decision{}).grad_norm, 1);
    EXPECT_FALSE(typed.train(scaler, INFINITY));
    EXPECT_TRUE(typed.train(scaler, 0.25));
    EXPECT_EQ(typed.value(), -0.75);
  }
}

TEST_F(LibTorch, UnscaleShowsTrueClippedGradientsWhichTheUserMayReplace) {
  scaler = GradScaler({.max_norm = 2}, nullptr);
  model.backward(scaler, 3);
  scaler.unscale_(model.optimizer);
  EXPECT_NEAR(model.weight.grad().norm().item<double>(), 2, 1e-5);
  EXPECT_NEAR(scaler.last_step().value_or(Decision{}).grad_norm, 6, 1e-5);
  model.weight.mutable_grad() = model.weight.grad() / 4;
  model.finish(scaler);
  EXPECT_NEAR(model.value(), -0.25, 1e-5);
}

TEST_F(LibTorch, CallsOutOfOrderAreRefusedAndChangeNothing) {
  EXPECT_THROW(scaler.update(), UsageError);
  EXPECT_THAT([&] { scaler.step(model.optimizer); },
              ThrowsMessage<UsageError>(HasSubstr("none of this optimizer's parameters")));
  model.backward(scaler, 1);
  scaler.unscale_(model.optimizer);
  EXPECT_THROW(scaler.unscale_(model.optimizer), UsageError);
  scaler.step(model.optimizer);
  EXPECT_THROW(scaler.step(model.optimizer), UsageError);
  EXPECT_THROW(scaler.unscale_(model.optimizer), UsageError);
  scaler.update();
  model.train(scaler, 1);
  EXPECT_EQ(model.value(), -2);
}

TEST_F(LibTorch, Fp16ParametersAreRefusedByName) {
  Model half(torch::kFloat16);
  scaler.name_parameters({{"head.weight", half.weight}});
  EXPECT_THAT([&] { half.train(scaler, 1); },
              ThrowsMessage<UsageError>(HasSubstr("head.weight is fp16")));
  EXPECT_EQ(half.value(), 0);
}

TEST_F(LibTorch, ATensorListedTwiceOrInTwoOptimizersIsUnscaledOnce) {
  Model wide(torch::kFloat64);
  for (Model* each : {&model, &wide}) {
    each->optimizer.param_groups()[0].params().push_back(each->weight);
    each->train(scaler, 1);
    each->train(scaler, 1);
    EXPECT_EQ(each->value(), -4);  // The optimizer itself steps it twice.
  }
  Sgd second({other.weight});
  other.backward(scaler, 1);
  scaler.step(second);
  other.finish(scaler);
  EXPECT_EQ(other.value(), -2);
}

TEST_F(LibTorch, AfterAnExceptionInTheOptimizerTheNextBatchIsRight) {
  model.optimizer.throws = true;
  EXPECT_THROW(model.train(scaler, 8), std::runtime_error);
  model.train(scaler, 1);
  EXPECT_EQ(model.value(), -1);

  model.optimizer.throws = true;
  EXPECT_THROW(model.train(scaler, 2), std::runtime_error);
  model.finish(scaler);  // The same step again.
  EXPECT_EQ(model.value(), -3);

  model.optimizer.zero_grad();
  other.optimizer.throws = true;
  scaler.scale(model.loss(1) + other.loss(1)).backward();
  scaler.step(model.optimizer);
  EXPECT_THROW(scaler.step(other.optimizer), std::runtime_error);
  model.train(scaler, 1);
  other.train(scaler, 1);
  EXPECT_EQ(model.value(), -5);
  EXPECT_EQ(other.value(), -1);
}

TEST_F(LibTorch, UpdateMayFollowEachOfTwoOptimizers) {
  for (int step = 1; step <= 3; ++step) {
    model.optimizer.zero_grad();
    other.optimizer.zero_grad();
    scaler.scale(model.loss(1) + other.loss(2)).backward();
    model.finish(scaler);
    other.finish(scaler);
    EXPECT_EQ(model.value(), -step);
    EXPECT_EQ(other.value(), -2 * step);
  }
  EXPECT_EQ(scaler.get_scale(), 256);
}

TEST_F(LibTorch, ALossMayBeScaledBeforeTheScaleMoves) {
  const torch::Tensor early = scaler.scale(other.loss(1));
  model.train(scaler, 1);
  early.backward();
  other.finish(scaler);
  EXPECT_EQ(other.value(), -1);
}

TEST_F(LibTorch, ABackwardPassAfterUnscaleAddsTrueGradientsAndIsChecked) {
  for (const double late : {2.0, HUGE_VAL}) {
    model.optimizer.zero_grad();
    model.backward(scaler, 1);
    scaler.unscale_(model.optimizer);
    model.backward(scaler, late);
    EXPECT_EQ(model.finish(scaler), late == 2);
    EXPECT_EQ(model.value(), -3);
  }
}

TEST_F(LibTorch, GradientsThatAreNotClearedAddUpAsWithoutAScaler) {
  model.train(scaler, 1);
  model.backward(scaler, 2);
  model.finish(scaler);
  EXPECT_EQ(model.value(), -4);
  model.finish(scaler);
  EXPECT_EQ(model.value(), -7);
  model.optimizer.zero_grad(/*set_to_none=*/false);
  model.backward(scaler, 1);
  model.finish(scaler);
  EXPECT_EQ(model.value(), -8);
}

TEST_F(LibTorch, GradientsSetByHandMayHaveAnyLayout) {
  const auto indices = torch::tensor({0, 0, 1, 2, 3}).unsqueeze(0);
  const auto sparse = [&](float value) {
    return torch::sparse_coo_tensor(indices, torch::tensor({.5F, .5F, 1.F, 1.F, 1.F}) * value, {4});
  };
  const std::array<std::function<torch::Tensor(float)>, 4> layouts{
      [](float value) { return torch::full({4}, value); },
      [](float value) { return torch::full({1}, value).expand({4}); },
      [](float value) { return torch::full({4, 2}, value).select(1, 0); }, sparse};
  double expected = 0;
  for (const auto& layout : layouts) {
    model.weight.mutable_grad() = layout(scaler.get_scale());
    EXPECT_TRUE(model.finish(scaler));
    EXPECT_EQ(scaler.last_step().value_or(Decision{}).grad_norm, 2);
    model.weight.mutable_grad() = layout(NAN);
    EXPECT_FALSE(model.finish(scaler));
    EXPECT_EQ(model.value(), --expected);
  }
}

TEST_F(LibTorch, AFailureNamesTheParameterAndLastsUntilReset) {
  torch::nn::Module module;
  module.register_parameter("gain", model.weight);
  scaler = GradScaler(module, {.scaling = Scaling::none, .patience = 2}, nullptr);
  model.train(scaler, NAN);
  for (const double gradient : {std::nan(""), 1.0}) {
    EXPECT_THAT([&] { model.train(scaler, gradient); },
                ThrowsMessage<TrainingFailed>(HasSubstr("\"gain\"")));
  }
  scaler.reset();
  model.train(scaler, 1);
  EXPECT_EQ(model.value(), -1);
}

TEST_F(LibTorch, ALoadedScalerGoesOnAsTheSavedOne) {
  scaler.set_growth_interval(3);
  for (int step = 0; step < 5; ++step) model.train(scaler, 1);
  std::stringstream file;
  torch::save(scaler, file);
  GradScaler loaded({.growth_interval = 3}, nullptr);
  torch::load(loaded, file);
  EXPECT_EQ(loaded.get_scale(), 8);
  other.train(loaded, 1);
  EXPECT_EQ(loaded.get_scale(), 16);

  std::stringstream foreign;
  torch::save(model.optimizer, foreign);
  EXPECT_THROW(torch::load(loaded, foreign), CheckpointError);
  loaded.update(1024);
  EXPECT_EQ(loaded.get_scale(), 1024);
}

TEST_F(LibTorch, OptimizersMayComeAndGo) {
  std::list<Model> models(2 * max_optimizers);
  for (Model& each : models) each.train(scaler, 1);
  for (const Model& each : models) EXPECT_EQ(each.value(), -1);
}

TEST_F(LibTorch, AScalerThatIsGoneLeavesGradientsAlone) {
  model.train(scaler, 1);
  scaler = GradScaler();
  model.loss(1).backward();
  EXPECT_EQ(model.weight.grad().mean().item<double>(), 2);
}

TEST_F(LibTorch, AnotherRanksOverflowSkipsTheStep) {
  std::array<Share, 2> shares;
  scaler.share_with({.count = 2, .mine = shares.data(), .all = shares.data(), .gather = [&] {
                       shares[1] = shares[0];
                       shares[1].evidence.findings.flagged = true;
                     }});
  EXPECT_FALSE(model.train(scaler, 1));
}

// Reads a gradient and a loss for each step, and prints what became of it.
void replay() {
  Model model;
  GradScaler scaler({.patience = 6, .max_norm = 1}, nullptr);
  scaler.name_parameters({{"weight", model.weight}});
  for (std::string gradient, loss; std::cin >> gradient >> loss;) {
    try {
      // A gradient that overflows in fp16 on its way, as under autocast.
      const bool overflows = std::stod(gradient) * scaler.get_scale() > 65504;
      model.train(scaler, overflows ? INFINITY : std::stod(gradient), std::stod(loss));
      const Decision decision = scaler.last_step().value_or(Decision{});
      std::printf("%s %s %.9g %.9g %.6g\n", std::string(to_string(decision.reason)).c_str(),
                  std::string(to_string(scaler.state())).c_str(), scaler.get_scale(),
                  std::abs(decision.grad_norm), model.value());
    } catch (const TrainingFailed& failure) {
      std::printf("%s\n", failure.what());
      scaler.reset();
    }
  }
}

}  // namespace
}  // namespace scalekeeper

// NOLINTNEXTLINE(bugprone-exception-escape): it then ends the test, with its message
int main(int argc, char** argv) {
  if (argc == 2 && std::string_view(argv[1]) == "replay") {
    scalekeeper::replay();
    return 0;
  }
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
