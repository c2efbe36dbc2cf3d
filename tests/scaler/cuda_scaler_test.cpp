// The device-side step. It runs on a GPU, and on the emulator.
#include "properties/kernels/cuda_host.hpp"
#include "scalekeeper/cuda/scaler.hpp"
#include "tests/kernels/on_backend.hpp"
#include "tests/scaler/trainer.hpp"

namespace scalekeeper::properties {
namespace {

// The device's twin of Trainer. Its memory holds two gradients and then the loss.
class DeviceStep : public OnBackend {
 protected:
  void start(const Config& config) {
    reports.clear();
    if (stream == nullptr) cuda::require(cudaStreamCreate(&stream), "creating a stream");
    memory = cuda::allocate<float>(3);
    const Tensor tensor{memory.get(), 2, DType::fp32, "layer.weight"};
    list = std::make_unique<cuda::TensorList>(Tensors{&tensor, 1}, stream);
    scaler = std::make_unique<cuda::Scaler>(
        config, stream, [this](const Report& report) { reports.push_back(report); });
  }

  void TearDown() override {
    if (stream != nullptr) cudaStreamDestroy(stream);
  }

  // Returns the scaled gradient.
  float backward(const Batch& batch) {
    const double scale = fetch(scaler->scale(), stream);
    const std::array values{0.0F, static_cast<float>(batch.gradient_at(scale) * scale),
                            static_cast<float>(batch.loss_value())};
    transfer(memory.get(), values.data(), 3, stream);
    return values[1];
  }

  // What the host finds in the same gradients as backward() leaves.
  static Evidence same_on(const Scaler& host, const Batch& batch) {
    std::array values{0.0F, static_cast<float>(batch.gradient_at(host.scale()) * host.scale())};
    const Tensor tensor{values.data(), 2, DType::fp32, "layer.weight"};
    return host.measure(batch.loss_value(), {&tensor, 1});
  }

  const float* loss() { return memory.get() + 2; }
  const Decision* step() { return scaler->step(loss(), *list, stream); }

  cudaGraphExec_t captured_step() {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    cuda::require(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal),
                  "starting a capture");
    step();
    cuda::require(cudaStreamEndCapture(stream, &graph), "ending a capture");
    cuda::require(cudaGraphInstantiate(&executable, graph, 0), "instantiating a graph");
    cudaGraphDestroy(graph);
    return executable;
  }

  void compare_step(Trainer& host, const Stretch& stretch) {
    for (const Batch& batch : stretch.batches) {
      const float scaled = backward(batch);
      const Decision expected = host.scaler.check(batch.optimizer, same_on(host.scaler, batch));
      const Decision got = fetch(scaler->unscale(batch.optimizer, loss(), *list, stream), stream);
      ASSERT_EQ(std::tuple(got.action, got.reason, got.cause),
                std::tuple(expected.action, expected.reason, expected.cause));
      if (got.apply()) {
        ASSERT_NEAR(fetch(memory.get() + 1, stream), scaled * expected.multiplier,
                    (1e-5 * scaled * expected.multiplier) + 1e-44);
      }
    }
    host.scaler.update();
    scaler->update(stream);
    ASSERT_EQ(fetch(scaler->scale(), stream), host.scaler.scale());
  }

  cudaStream_t stream = nullptr;
  cuda::DeviceMemory<float> memory;
  std::unique_ptr<cuda::TensorList> list;
  std::unique_ptr<cuda::Scaler> scaler;
  std::vector<Report> reports;
};

TEST_P(DeviceStep, DecidesUnscalesAndReportsAsTheHostDoes) {
  Choose choose = Choose::from_seed(7);
  for (int round = 0; round < 40; ++round) {
    Scenario scenario = generate_scenario(choose);
    scenario.config.on_failure = OnFailure::return_decision;
    SCOPED_TRACE(to_source(scenario));
    Trainer host(scenario.config);
    start(scenario.config);
    for (const Stretch& stretch : scenario.script) {
      if (stretch.aside == Aside::reset) {
        host.scaler.reset();
        scaler->reset(stream);
      } else if (stretch.aside == Aside::set_scale && scenario.config.scaling == Scaling::dynamic) {
        host.scaler.set_scale(std::ldexp(1, stretch.exponent));
        scaler->set_scale(std::ldexp(1, stretch.exponent), stream);
      } else if (stretch.aside != Aside::nothing) {
        const std::string of_device = scaler->checkpoint(stream);
        scaler->restore(host.scaler.checkpoint(), stream);
        host.scaler.restore(of_device);
      }
      for (int time = 0; time < std::min(stretch.times, 25); ++time)
        ASSERT_NO_FATAL_FAILURE(compare_step(host, stretch));
    }
    scaler->synchronize(stream);
    EXPECT_EQ(scaler->state(), host.scaler.state());
    std::swap(host.reports, reports);
    const std::vector<std::string> of_device = host.said();
    host.reports = reports;
    EXPECT_EQ(of_device, host.said());
  }
}

TEST_P(DeviceStep, AFailureLatchesAtOnceAndReachesTheHostExactlyLagStepsLater) {
  start({.scaling = Scaling::none, .patience = 1});
  backward(broken_forward);
  EXPECT_EQ(fetch(step(), stream).action, Action::failed);
  for (std::uint32_t later = 1; later < cuda::Scaler::lag; ++later) {
    backward(healthy);
    EXPECT_EQ(fetch(step(), stream).action, Action::failed);
  }
  EXPECT_THAT([&] { step(); }, ThrowsMessage<TrainingFailed>(
                                   AllOf(HasSubstr("step 1: training failed (nonfinite_loss)"),
                                         HasSubstr("layer.weight"))));
  EXPECT_THROW(scaler->synchronize(stream), TrainingFailed);
}

TEST_P(DeviceStep, AWholeStepReplaysFromAGraph) {
  start({.init_scale = 0x1p20, .max_norm = 0.03125});
  cudaGraphExec_t graph = captured_step();
  Scaler host({.init_scale = 0x1p20}, nullptr);
  for (int replay = 0; replay < 40; ++replay) {
    (void)host.step(same_on(host, healthy));
    backward(healthy);
    cuda::require(cudaGraphLaunch(graph, stream), "launching a graph");
    scaler->poll(stream);
  }
  scaler->synchronize(stream);
  EXPECT_NEAR(fetch(memory.get() + 1, stream), 0.03125, 1e-6);
  EXPECT_EQ(fetch(scaler->scale(), stream), host.scale());
  EXPECT_LT(host.scale(), 0x1p20);
  EXPECT_EQ(scaler->state(), State::stable);
  EXPECT_THAT(reports.front().message(), HasSubstr("step 1: skipped"));
  cudaGraphExecDestroy(graph);
}

TEST_P(DeviceStep, ReplaysWithoutAPollLoseOldReportsButNeverTheFailure) {
  start({.scaling = Scaling::none, .patience = 100});
  cudaGraphExec_t graph = captured_step();
  backward(broken_backward);
  for (int replay = 0; replay < 200; ++replay)
    cuda::require(cudaGraphLaunch(graph, stream), "launching a graph");
  EXPECT_THAT([&] { scaler->synchronize(stream); },
              ThrowsMessage<TrainingFailed>(HasSubstr("step 100")));
  EXPECT_THAT(reports.front().message(), HasSubstr("were lost"));
  cudaGraphExecDestroy(graph);
}

TEST_P(DeviceStep, CheckWritesNothingAndCallsOutOfOrderAreRefused) {
  start({});
  EXPECT_THROW(scaler->update(stream), UsageError);
  const float scaled = backward(healthy);
  EXPECT_EQ(fetch(scaler->check(0, nullptr, *list, stream), stream).multiplier, 0x1p-16F);
  EXPECT_EQ(fetch(memory.get() + 1, stream), scaled);
  EXPECT_THROW(scaler->check(0, nullptr, *list, stream), UsageError);
  EXPECT_THROW(step(), UsageError);
}

TEST_P(DeviceStep, Fp16GradientsWithoutMastersAreRefusedUnlessNothingIsWritten) {
  start({});
  backward(healthy);
  const Tensor tensor{memory.get(), 2, DType::fp16, "half"};
  cuda::TensorList halves({&tensor, 1}, stream);
  EXPECT_THROW(scaler->step(nullptr, halves, stream), Fp16InPlace);
  EXPECT_TRUE(fetch(scaler->check(0, nullptr, halves, stream), stream).apply());
}

// Rank 1 is made up: its share is written next to this rank's.
class TwoRanks : public DeviceStep {
 protected:
  void join(Layout layout) {
    scaler->join(
        0, 2, layout, [this](const void* mine, void* all, std::size_t bytes, cudaStream_t on) {
          cuda::require(cudaMemcpyAsync(all, mine, bytes, cudaMemcpyDefault, on), "gathering");
          transfer(static_cast<Share*>(all) + 1, &other, 1, on);
        });
  }

  Share other{.evidence = {}, .exponent = 16};
};

TEST_P(TwoRanks, ShardsAddToTheNormAndReplicasCountOnce) {
  for (const auto& [layout, factor] : {std::pair{Layout::shards, 1.25}, {Layout::replicas, 1.0}}) {
    start({});
    join(layout);
    const double scaled = backward(healthy);
    other.evidence.findings.census.sum_squares = 0.5625 * scaled * scaled;
    EXPECT_DOUBLE_EQ(fetch(step(), stream).grad_norm, factor * scaled * 0x1p-16);
  }
}

TEST_P(TwoRanks, AnotherRanksNanSkipsTheStepAndIsNamed) {
  start({});
  join(Layout::shards);
  other.evidence = {{.census = {.nan = 1, .first = {0, 7, 3}}, .loss = 1.0},
                    TensorName("far.bias")};
  other.evidence.on_rank(1);
  backward(healthy);
  EXPECT_FALSE(fetch(step(), stream).apply());
  scaler->synchronize(stream);
  EXPECT_THAT(reports.front().message(), HasSubstr("\"far.bias\" at index 3 on rank 1"));
}

TEST_P(TwoRanks, DifferentScalesApplyNothingAndAreAnError) {
  start({});
  join(Layout::replicas);
  other.exponent = 15;
  backward(healthy);
  EXPECT_FALSE(fetch(step(), stream).apply());
  EXPECT_THAT([&] { scaler->synchronize(stream); },
              ThrowsMessage<UsageError>(HasSubstr("different loss scales")));
}

#ifdef SCALEKEEPER_EMULATED_CUDA
TEST_P(DeviceStep, AStepIsTwoLaunchesAndLetsTheHostRunAhead) {
  start({});
  backward(healthy);
  const emulator::Calls before = emulator::calls();
  for (int time = 0; time < 10; ++time) step();
  EXPECT_EQ(emulator::calls().launches, before.launches + 20);
  EXPECT_EQ(emulator::calls().allocations, before.allocations);
  EXPECT_EQ(emulator::calls().stream_waits, before.stream_waits);
  EXPECT_EQ(emulator::backlog(stream), 3 * cuda::Scaler::lag);  // Two kernels and a copy each.
}
#endif

}  // namespace

INSTANTIATE_TEST_SUITE_P(Scaler, TwoRanks, testing::ValuesIn(backends_under_test()),
                         name_of_backend);
INSTANTIATE_TEST_SUITE_P(Scaler, DeviceStep, testing::ValuesIn(backends_under_test()),
                         name_of_backend);

}  // namespace scalekeeper::properties
