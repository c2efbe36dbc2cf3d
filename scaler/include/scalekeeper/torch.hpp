// PyTorch's GradScaler, for LibTorch. It is compiled in your project, against your LibTorch.
//
//   scalekeeper::GradScaler scaler(*model, {.max_norm = 1.0});
//   for (const auto& batch : *loader) {
//     optimizer.zero_grad();
//     scaler.scale(loss_under_autocast(model, batch)).backward();
//     scaler.step(optimizer);  // Throws TrainingFailed.
//     scaler.update();
//   }
//
// LibTorch's optimizers cannot skip a step by themselves, so each check waits for the GPU once.
#pragma once

#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>
#include <torch/serialize/archive.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "scalekeeper/engine.hpp"
#include "scalekeeper/libtorch/gradients.hpp"
#include "scalekeeper/libtorch/parameters.hpp"

namespace scalekeeper {

// Not safe to call from several threads at once. A call out of order throws UsageError.
class GradScaler {
 public:
  // For bf16 and fp32, give `.scaling = Scaling::none`. Throws ConfigError.
  explicit GradScaler(const Config& config = {}, ReportSink reports = log_to_stderr())
      : config_(config),
        engine_(std::make_shared<Engine>(config, std::move(reports), nullptr, gpus_)) {}

  // Reports then name the model's parameters.
  explicit GradScaler(const torch::nn::Module& model, const Config& config = {},
                      ReportSink reports = log_to_stderr())
      : GradScaler(config, std::move(reports)) {
    name_parameters(model.named_parameters());
  }

  GradScaler(GradScaler&&) = default;
  GradScaler& operator=(GradScaler&&) = default;
  GradScaler(const GradScaler&) = delete;
  GradScaler& operator=(const GradScaler&) = delete;
  ~GradScaler() = default;

  void name_parameters(const torch::OrderedDict<std::string, torch::Tensor>& named) {
    for (const auto& each : named) parameters_.of(each.value()).name = each.key();
  }

  // For a job with several ranks: each check then gathers their findings, so that all decide alike.
  void share_with(Ranks ranks) { ranks_ = std::move(ranks); }

  // The training step.

  [[nodiscard]] torch::Tensor scale(const torch::Tensor& loss) {
    if (!loss.defined()) throw UsageError("scale() was given an undefined tensor");
    if (was_interrupted()) end_step();
    watch(loss);
    parameters_.find_under(loss);
    if (!is_enabled()) return loss;
    const float factor = get_scale();
    torch::Tensor scaled = loss * at::scalar_tensor(factor, torch::kFloat32);
    if (!scaled.requires_grad()) return scaled;
    // The scale may have moved by the time of the backward pass.
    scaled.register_hook([engine = engine_, factor](const torch::Tensor& gradient) {
      const float ratio = engine->read().scale() / factor;
      return ratio == 1 || !gradient.defined() ? gradient : gradient * ratio;
    });
    return scaled;
  }

  [[nodiscard]] std::vector<torch::Tensor> scale(std::vector<torch::Tensor> losses) {
    for (torch::Tensor& loss : losses) loss = scale(loss);
    return losses;
  }

  // Unscales, and clips to `max_norm`, ahead of step(). Throws TrainingFailed.
  void unscale_(torch::optim::Optimizer& optimizer) {
    const Tracked tracked = track(optimizer, "unscale_()");
    if (engine_->checked(tracked.number) && has_decision(tracked)) {
      throw UsageError("unscale_() was already called for this optimizer; call update() first");
    }
    check(tracked);
  }

  // Calls `optimizer.step()` if the gradients are finite, and says so. Throws TrainingFailed.
  bool step(torch::optim::Optimizer& optimizer) {
    const Tracked tracked = track(optimizer, "step()");
    if (!has_decision(tracked)) check(tracked);
    const bool apply = engine_->begin_step(tracked.number).apply;
    const auto run = [&] {
      if (apply) optimizer.step();
    };
    finally(run,
            [&] { std::ranges::for_each(tracked.parameters, &libtorch::Parameter::mark_used); });
    engine_->end_step(tracked.number);
    return apply;
  }

  void update(std::optional<double> new_scale = std::nullopt) {
    if (!engine_->in_step() && !new_scale && state() != State::failed) {
      throw UsageError("update() was called, but neither step() nor unscale_() was");
    }
    end_step();
    if (new_scale) edit([&](Scaler& scaler) { scaler.set_scale(*new_scale); });
  }

  // What happened.

  [[nodiscard]] float get_scale() const { return scaler().scale(); }
  [[nodiscard]] bool is_enabled() const { return config_.scaling != Scaling::none; }
  [[nodiscard]] State state() const { return scaler().state(); }
  // For its counters and warnings.
  [[nodiscard]] const Scaler& scaler() const { return engine_->read(); }
  // Of the optimizer that was checked last.
  [[nodiscard]] std::optional<Decision> last_step() const { return engine_->decision(latest_); }

  // Settings and checkpoints. Setting a growth factor or interval selects the classic rule.

  [[nodiscard]] double get_growth_factor() const { return config_.growth_factor.value_or(2); }
  [[nodiscard]] double get_backoff_factor() const { return config_.backoff_factor.value_or(0.5); }
  [[nodiscard]] std::int64_t get_growth_interval() const {
    return config_.growth_interval.value_or(2000);
  }
  void set_growth_factor(double factor) { set(&Config::growth_factor, factor); }
  void set_backoff_factor(double factor) { set(&Config::backoff_factor, factor); }
  void set_growth_interval(std::int64_t steps) { set(&Config::growth_interval, steps); }

  // As newly constructed. This is the way out of `failed`.
  void reset() {
    edit(&Scaler::reset);
    forget_step();
  }

  // What `torch::save` and `torch::load` call. The config is not stored.
  void save(torch::serialize::OutputArchive& archive) const {
    archive.write(archive_key, c10::IValue(scaler().checkpoint()));
  }

  // Throws CheckpointError, and then nothing has changed.
  void load(torch::serialize::InputArchive& archive) {
    c10::IValue stored;
    if (!archive.try_read(archive_key, stored) || !stored.isString()) {
      throw CheckpointError("the archive does not hold the state of a scalekeeper::GradScaler");
    }
    Scaler(config_, nullptr).restore(stored.toStringRef());
    edit([&](Scaler& scaler) {
      scaler.reset();
      scaler.restore(stored.toStringRef());
      if (scaler.in_step()) scaler.update();  // It was saved between step() and update().
    });
    forget_step();
  }

 private:
  static constexpr const char* archive_key = "scalekeeper";
  static constexpr std::size_t most_waiting_losses = 1024;

  // An optimizer is known by its address. All else that outlasts a step is kept by parameter.
  struct Slot {
    const torch::optim::Optimizer* optimizer;
    libtorch::GradientList gradients;
  };

  struct Tracked {
    std::uint32_t number = 0;
    std::vector<torch::Tensor> tensors{};
    std::vector<libtorch::Parameter*> parameters{};
  };

  static void finally(const auto& work, const auto& afterwards) {
    try {
      work();
    } catch (...) {
      afterwards();
      throw;
    }
    afterwards();
  }

  std::uint32_t number_of(const torch::optim::Optimizer& optimizer) {
    const auto known = std::ranges::find(slots_, &optimizer, &Slot::optimizer);
    if (known != slots_.end()) return known - slots_.begin();
    if (slots_.size() < max_optimizers) {
      slots_.push_back({&optimizer, libtorch::GradientList(gpus_)});
      return slots_.size() - 1;
    }
    // Some of the earlier ones may be long gone.
    for (std::uint32_t number = max_optimizers; number-- > 0;) {
      if (engine_->checked(number)) continue;
      slots_[number].optimizer = &optimizer;
      engine_->reopen(number);
      return number;
    }
    throw UsageError("a GradScaler serves up to " + std::to_string(max_optimizers) +
                     " optimizers in a step; use a second one");
  }

  Tracked track(torch::optim::Optimizer& optimizer, const std::string& call) {
    Tracked tracked{.number = number_of(optimizer)};
    if (engine_->checked(tracked.number) && engine_->stage(tracked.number) == Stage::stepped) {
      throw UsageError(call + " was called after this optimizer's step(); call update() first");
    }
    for (const auto& group : optimizer.param_groups()) {
      for (const torch::Tensor& tensor : group.params()) {
        tracked.tensors.push_back(tensor);
        tracked.parameters.push_back(&parameters_.of(tensor));
      }
    }
    return tracked;
  }

  [[nodiscard]] bool has_decision(const Tracked& tracked) const {
    const Stage stage = engine_->stage(tracked.number);
    return (stage == Stage::checked || stage == Stage::interrupted) &&
           std::ranges::any_of(tracked.tensors, [](const auto& t) { return t.grad().defined(); }) &&
           std::ranges::none_of(tracked.parameters, &libtorch::Parameter::has_new_gradient);
  }

  [[nodiscard]] bool was_interrupted() const {
    for (std::uint32_t number = 0; number < slots_.size(); ++number) {
      if (engine_->checked(number) && engine_->stage(number) == Stage::interrupted) return true;
    }
    return false;
  }

  // Reading a loss on a GPU would wait, so that is left to the check, which waits anyway.
  void watch(const torch::Tensor& loss) {
    if (loss.numel() != 1 || !loss.is_floating_point()) return;
    losses_.push_back(loss.detach().clone());
    if (losses_.size() == most_waiting_losses) read_losses();
  }

  void read_losses() {
    for (const torch::Tensor& loss : std::exchange(losses_, {}))
      engine_->watch(loss.item<double>());
  }

  void check(const Tracked& tracked) {
    // These gradients came after the step's decision, so they begin a step of their own.
    if (engine_->checked(tracked.number)) end_step();
    engine_->synchronize();
    read_losses();
    std::vector<std::string> names;
    for (libtorch::Parameter* parameter : tracked.parameters) {
      parameter->before_check();
      names.push_back(parameter->name);
    }
    engine_->reopen(latest_ = tracked.number);
    libtorch::GradientList& list = slots_[tracked.number].gradients;
    const auto run = [&] {
      Gradients& gradients = list.collect(tracked.tensors, std::move(names), is_enabled());
      const Request request{.writer = Writer::always, .ranks = ranks_ ? &*ranks_ : nullptr};
      if (engine_->check(tracked.number, gradients, request)) return;
      throw UsageError(
          "none of this optimizer's parameters has a gradient, so a step would train nothing. Was "
          "it made for other parameters, are they frozen, or is backward() missing?");
    };
    finally(run, [&] {
      list.release();
      note_what_the_check_left(tracked);
    });
  }

  void note_what_the_check_left(const Tracked& tracked) {
    const Stage stage = engine_->stage(tracked.number);
    if (stage == Stage::interrupted) {  // Some gradients may be unscaled, and others not.
      for (const torch::Tensor& tensor : tracked.tensors) tensor.mutable_grad().reset();
      engine_->reopen(tracked.number);
    } else if (stage != Stage::ready) {
      std::ranges::for_each(tracked.parameters, &libtorch::Parameter::mark_unscaled);
    }
  }

  // Makes a call that may move the scale, and brings the waiting gradients along.
  void move_scale(const auto& call) {
    const float before = get_scale();
    finally(call, [&] { parameters_.end_step(get_scale() / before); });
  }

  void end_step() {
    move_scale([&] { engine_->update(); });
  }

  void edit(const std::function<void(Scaler&)>& change) {
    move_scale([&] { engine_->edit(change); });
  }

  void forget_step() {
    for (std::uint32_t number = 0; number < slots_.size(); ++number) engine_->reopen(number);
    engine_->forget_decisions();
    losses_.clear();
  }

  template <class Value>
  void set(std::optional<Value> Config::* setting, Value value) {
    Config changed = config_;
    changed.*setting = value;
    edit([&](Scaler& scaler) { scaler.reconfigure(changed); });
    config_ = changed;
  }

  Config config_;
  std::shared_ptr<engine::Gpus> gpus_ = libtorch::gpus();
  std::shared_ptr<Engine> engine_;
  libtorch::Parameters parameters_{engine_};
  std::vector<Slot> slots_;  // By the optimizer's number.
  std::vector<torch::Tensor> losses_;
  std::optional<Ranks> ranks_;
  std::uint32_t latest_ = 0;
};

inline torch::serialize::OutputArchive& operator<<(torch::serialize::OutputArchive& archive,
                                                   const GradScaler& scaler) {
  scaler.save(archive);
  return archive;
}

inline torch::serialize::InputArchive& operator>>(torch::serialize::InputArchive& archive,
                                                  GradScaler& scaler) {
  scaler.load(archive);
  return archive;
}

}  // namespace scalekeeper
