// The step that every framework's scaler runs: measure, gather, decide, apply.
//
//   engine.watch(loss);
//   engine.check(n, gradients, {.writer = Writer::if_applied});
//   if (engine.begin_step(n).apply) optimizer.step();
//   engine.end_step(n);
//   engine.update();
//
// The state lives on the host until follow() moves it to a GPU. The step of an optimizer that skips
// by itself is then all kernels, and the host hears of it `lag` updates later.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <optional>

#include "scalekeeper/gradients.hpp"
#include "scalekeeper/ranks.hpp"
#include "scalekeeper/scaler.hpp"

namespace scalekeeper {

// Who unscales and clips the gradients.
enum class Writer : std::uint8_t {
  always,      // The engine, also on a skip, since the user will read them.
  if_applied,  // The engine.
  optimizer,   // The optimizer, by `Verdict::grad_scale`, or the engine where that would be wrong.
  nobody,      // The caller does, in fp32 and by its own means.
};

enum class Watched : std::uint8_t {
  loss,
  before_reduction,  // The largest magnitude in gradients that are about to be all-reduced.
};

// How far an optimizer has come with its gradients.
enum class Stage : std::uint8_t {
  ready,        // They are as the backward pass left them.
  checked,      // There is a decision for them, which outlasts an update.
  interrupted,  // A check or the optimizer's step began and did not end.
  stepped,      // They were used, and may be unscaled.
};

struct Request {
  Writer writer = Writer::if_applied;
  // For an optimizer that skips by itself, once follow() has agreed: the check then does not wait,
  // and leaves `found_inf`, `grad_scale` and the gradient norm in these three values on the GPU.
  float* outputs = nullptr;
  const Ranks* ranks = nullptr;
  std::optional<double> max_norm{};  // In place of the config's.
  // As in `Findings`.
  bool flagged = false;
  bool loss_is_local = false;
  bool never_cleared = false;
  // A scaled norm above this counts as an overflow.
  double largest_norm = std::numeric_limits<double>::infinity();
};

// What the optimizer is to do.
struct Verdict {
  bool apply = false;   // Call it.
  bool on_gpu = false;  // It must then be given `found_inf`, from `Request::outputs`.
  bool folded = false;  // It must divide by `grad_scale`, which is there too if `on_gpu`.
  float grad_scale = 1;
};

// One optimizer's part in a step that has ended.
struct StepSummary {
  std::uint64_t step = 0;
  std::uint32_t optimizer = 0;
  bool several_optimizers = false;
  Decision decision;
  Loss loss;
  float scale = 1;  // For the next step.
  State state = State::warmup;
  std::uint32_t warnings = 0;  // Bit n is set while `all_warnings[n]` stands.
};

// Receives each summary once, in order. It must neither throw nor call the engine.
using StepSink = std::function<void(const StepSummary&)>;

// A remembered scale, by which gradients can be brought to the present one.
struct Mark {
  std::uint32_t index = 0;

  static constexpr std::uint32_t count = 2 + (2 * max_optimizers);
  // Set by note().
  SCALEKEEPER_HD static constexpr Mark update() { return {0}; }
  SCALEKEEPER_HD static constexpr Mark backward() { return {1}; }
  // Set by a check: the scale that it found, and the one in what it and the optimizer wrote.
  SCALEKEEPER_HD static constexpr Mark found(std::uint32_t n) { return {2 + (2 * n)}; }
  SCALEKEEPER_HD static constexpr Mark left(std::uint32_t n) { return {3 + (2 * n)}; }
};

// Not safe to call from several threads at once. Optimizers are numbered from 0.
class Engine {
 public:
  static constexpr std::uint32_t lag = 4;

  // Throws ConfigError. `gpus` comes from `cuda::gpus()`.
  explicit Engine(const Config& config, ReportSink reports = log_to_stderr(),
                  StepSink steps = nullptr, std::shared_ptr<engine::Gpus> gpus = nullptr);
  Engine(const Engine&) = delete;
  Engine(Engine&&) = delete;
  Engine& operator=(const Engine&) = delete;
  Engine& operator=(Engine&&) = delete;
  ~Engine();

  // A check sees the values watched since the last check, or else those that that one saw.
  void watch(double value, Watched what = Watched::loss);
  // The same for a value on the GPU that holds the state, without a wait.
  void watch_on_gpu(const float* value, Watched what = Watched::loss);

  // Moves the state to the one GPU that holds these gradients, unless another optimizer has taken
  // it elsewhere, and returns whether it is there. `scale`, on that GPU, is then kept up to date.
  bool follow(std::uint32_t optimizer, const Gradients& gradients, float* scale);
  // Returns false, with nothing decided, if no rank has a gradient. Throws TrainingFailed.
  bool check(std::uint32_t optimizer, Gradients& gradients, const Request& request);
  // Call these two around the optimizer's own step. Throws TrainingFailed.
  Verdict begin_step(std::uint32_t optimizer);
  void end_step(std::uint32_t optimizer);
  // The optimizer has new gradients, so it needs a new check.
  void reopen(std::uint32_t optimizer);
  // Moves the scale, if an optimizer was checked. Outside a capture it ends with poll().
  void update();

  // Delivers the reports up to `lag` polls ago, and throws TrainingFailed if they hold a failure.
  void poll();
  // The same for every report so far, which waits.
  void synchronize();
  // Delivers the reports of every update so far. It may be called during a capture.
  void flush();

  // Remembers the present scale as `Mark::update()` or `Mark::backward()`.
  void note(Mark mark);
  // Multiplies gradients that carry the marked scale, so that they carry the present one. Then the
  // mark is moved too, if they were `all` that it stood for.
  void rescale(Gradients& gradients, Mark mark, bool all = true);

  [[nodiscard]] Stage stage(std::uint32_t optimizer) const;
  [[nodiscard]] Verdict verdict(std::uint32_t optimizer) const;  // Of its latest check.
  [[nodiscard]] bool checked(std::uint32_t optimizer) const;     // Since the last update.
  [[nodiscard]] bool in_step() const;  // A check or an optimizer's step came after the last update.
  [[nodiscard]] std::optional<int> gpu() const;  // That holds the state.

  // The scaler as of now. On a GPU this waits, and the state stays there.
  [[nodiscard]] const Scaler& read();
  // Changes it, for example by set_scale() or restore().
  void edit(const std::function<void(Scaler&)>& change);
  // The latest decision that the host has heard of. After read(), that is the latest of all.
  [[nodiscard]] std::optional<Decision> decision(std::uint32_t optimizer) const;
  void forget_decisions();

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace scalekeeper
