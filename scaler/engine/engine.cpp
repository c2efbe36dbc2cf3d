#include "scalekeeper/engine.hpp"

#include <array>
#include <utility>

#include "kernels/arguments.hpp"
#include "scaler/engine/plan.hpp"
#include "scaler/engine/state_store.hpp"

namespace scalekeeper {

struct Engine::Parts {
  struct Optimizer {
    Stage stage = Stage::ready;
    Verdict verdict;
    bool repeatable = false;  // An interrupted step has left the gradients as the check did.
  };

  std::shared_ptr<engine::Gpus> gpus;
  engine::StateStore store;
  std::array<Optimizer, max_optimizers> optimizers{};
  bool in_step = false;
  std::uint32_t followed = 0;  // The optimizer that the state follows from GPU to GPU.

  [[nodiscard]] bool holds_state(std::optional<int> gpu) const {
    return store.device() != nullptr && gpu == store.device()->device();
  }

  engine::Check plan(std::uint32_t optimizer, const Gradients& gradients, const Request& request) {
    const bool cannot_fold = request.writer == Writer::optimizer && gradients.must_be_written();
    engine::Check check =
        store.begin_check(optimizer, cannot_fold ? Writer::if_applied : request.writer);
    const bool scaled = store.setup().policy.scaling != Scaling::none;
    if (const auto fp16 = gradients.first_fp16();
        fp16 && scaled && check.writer < Writer::optimizer)
      refuse_fp16(*fp16, gradients.name(*fp16));

    Findings& findings = check.share.evidence.findings;
    findings.flagged = request.flagged;
    findings.loss_is_local = request.loss_is_local;
    findings.never_cleared = request.never_cleared;
    check.share.has_gradients = !gradients.empty();
    check.max_norm = request.max_norm.value_or(check.max_norm);
    check.largest_norm = request.largest_norm;
    if (request.ranks != nullptr) {
      check.rank = request.ranks->rank;
      check.layout = request.ranks->layout;
    }
    plan_passes(check,
                {.scaled = scaled,
                 .masters = gradients.has_masters(),
                 .fp16 = gradients.first_fp16().has_value(),
                 .clipped_last = engine::was_clipped(store.decisions[optimizer], check.max_norm),
                 .on_gpu = gradients.has_gpu()});
    return check;
  }

  // Nothing if no rank has a gradient.
  std::optional<Verdict> check_on_host(engine::Check check, Gradients& gradients,
                                       const Ranks* ranks) {
    check.share.waits = true;
    const float scale = store.read().scale();
    const Census census = gradients.run(check.one_pass() ? Pass::unscale : Pass::census,
                                        check.writer == Writer::nobody ? 1 : 1 / scale);
    const engine::Outcome outcome =
        store.decide_on_host(check, census, TensorName(gradients.name(census.first.tensor)), ranks);
    if (outcome.entry.trouble == engine::Trouble::no_gradients) return std::nullopt;
    const bool apply = outcome.entry.record.decision.apply();
    const bool masters_unwritten = gradients.has_masters() && check.writer != Writer::nobody &&
                                   (apply || check.writer == Writer::always);
    if (outcome.multiplier != 1 || masters_unwritten) {
      gradients.run(Pass::multiply, outcome.multiplier);
    }
    return Verdict{
        .apply = apply, .folded = outcome.grad_scale != 1, .grad_scale = outcome.grad_scale};
  }

  Verdict check_on_gpu(const engine::Check& check, Gradients& gradients, const Request& request) {
    store.enqueue().check(check, gradients.bound_parts(), request.ranks, request.outputs);
    store.count_check(check.optimizer);
    const bool multiplier_is_1 =
        check.max_norm == 0 && store.setup().policy.scaling == Scaling::none;
    return {.apply = true,
            .on_gpu = true,
            .folded = check.writer == Writer::optimizer && !multiplier_is_1};
  }
};

Engine::Engine(const Config& config, ReportSink reports, StepSink steps,
               std::shared_ptr<engine::Gpus> gpus)
    : parts_(new Parts{std::move(gpus), {config, std::move(reports), std::move(steps)}}) {}

Engine::~Engine() = default;

void Engine::watch(double value, Watched what) { parts_->store.watch(what, value); }

void Engine::watch_on_gpu(const float* value, Watched what) {
  if (!gpu()) throw UsageError("watch_on_gpu() was called, but the state is on the host");
  parts_->store.enqueue().watch(what, value, 0);
}

bool Engine::follow(std::uint32_t optimizer, const Gradients& gradients, float* scale) {
  Parts& parts = *parts_;
  const std::optional<int> wanted = gradients.only_gpu();
  if (wanted && !parts.holds_state(wanted) && (!gpu() || optimizer == parts.followed)) {
    parts.store.move_to(parts.gpus->make_ledger(*wanted, scale));
    parts.followed = optimizer;
  }
  return parts.holds_state(wanted);
}

bool Engine::check(std::uint32_t optimizer, Gradients& gradients, const Request& request) {
  Parts& parts = *parts_;
  parts.in_step = true;
  parts.store.raise_failure();
  const engine::Check check = parts.plan(optimizer, gradients, request);
  const bool on_gpu = request.outputs != nullptr;
  if (on_gpu && !parts.holds_state(gradients.only_gpu())) {
    throw UsageError("a check can stay on a GPU only if follow() has moved the state there");
  }

  // It stays so if anything below throws.
  Parts::Optimizer& mine = parts.optimizers[optimizer] = {Stage::interrupted, {}, false};
  const std::optional<Verdict> verdict = on_gpu
                                             ? parts.check_on_gpu(check, gradients, request)
                                             : parts.check_on_host(check, gradients, request.ranks);
  mine = verdict ? Parts::Optimizer{Stage::checked, *verdict, true} : Parts::Optimizer{};
  try {
    parts.store.raise_failure();
  } catch (...) {
    mine.stage = Stage::stepped;
    throw;
  }
  return verdict.has_value();
}

Verdict Engine::begin_step(std::uint32_t optimizer) {
  Parts::Optimizer& mine = parts_->optimizers.at(optimizer);
  parts_->store.raise_failure();
  if (mine.stage == Stage::ready || mine.stage == Stage::stepped) {
    throw UsageError("begin_step() was called, but the optimizer's gradients were not checked");
  }
  if (!mine.repeatable) {
    throw UsageError(
        "this optimizer's last step was interrupted, and may have unscaled some of its gradients "
        "and not others; run the backward pass again");
  }
  parts_->in_step = true;
  mine.stage = Stage::interrupted;
  mine.repeatable = !mine.verdict.folded;
  return mine.verdict;
}

void Engine::end_step(std::uint32_t optimizer) {
  parts_->optimizers.at(optimizer).stage = Stage::stepped;
}

void Engine::reopen(std::uint32_t optimizer) { parts_->optimizers.at(optimizer) = {}; }

void Engine::update() {
  parts_->in_step = false;
  parts_->store.update();
}

void Engine::poll() { parts_->store.poll(); }

void Engine::synchronize() {
  parts_->store.read();
  parts_->store.raise_failure(/*once=*/true);
}

void Engine::flush() { parts_->store.flush(); }

void Engine::note(Mark mark) {
  if (mark.index > Mark::backward().index) throw UsageError("only a check sets that mark");
  parts_->store.note(mark);
}

void Engine::rescale(Gradients& gradients, Mark mark, bool all) {
  if (mark.index >= Mark::count) throw UsageError("there is no such mark");
  if (parts_->store.is_present(mark)) return;
  if (parts_->holds_state(gradients.only_gpu())) {
    parts_->store.enqueue().rescale(gradients.bound_parts(), mark, all);
  } else if (const float ratio = parts_->store.catch_up(mark, all); ratio != 1) {
    gradients.run(Pass::multiply, ratio);
  }
}

Stage Engine::stage(std::uint32_t optimizer) const {
  return parts_->optimizers.at(optimizer).stage;
}

Verdict Engine::verdict(std::uint32_t optimizer) const {
  return parts_->optimizers.at(optimizer).verdict;
}

bool Engine::checked(std::uint32_t optimizer) const {
  return optimizer < max_optimizers && (parts_->store.checked() & machine::bit(optimizer)) != 0;
}

bool Engine::in_step() const { return parts_->in_step; }

std::optional<int> Engine::gpu() const {
  const engine::DeviceLedger* device = parts_->store.device();
  return device != nullptr ? std::optional(device->device()) : std::nullopt;
}

const Scaler& Engine::read() { return parts_->store.read(); }

void Engine::edit(const std::function<void(Scaler&)>& change) { parts_->store.edit(change); }

std::optional<Decision> Engine::decision(std::uint32_t optimizer) const {
  return parts_->store.decisions.at(optimizer);
}

void Engine::forget_decisions() { parts_->store.decisions = {}; }

}  // namespace scalekeeper
