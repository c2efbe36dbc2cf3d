#include "scalekeeper/scaler.hpp"

#include <utility>

#include "scaler/call_order.hpp"
#include "scaler/machine/msm.hpp"
#include "scaler/scaler_parts.hpp"

namespace scalekeeper {

using machine::Msm;

Scaler::Scaler(const Config& config, ReportSink sink)
    : parts_(new Parts{{}, Setup(config, std::move(sink))}) {
  parts_->core = Core::fresh(parts_->setup.policy);
}

Scaler::Scaler(Scaler&&) noexcept = default;
Scaler& Scaler::operator=(Scaler&&) noexcept = default;
Scaler::~Scaler() = default;

float Scaler::scale() const { return power_of_two(parts_->core.memory.exponent); }

Decision Scaler::step(Loss loss, Tensors gradients) { return step(measure(loss, gradients)); }

Decision Scaler::step(const Evidence& evidence) {
  require_between_steps(parts_->journal.checked(), "step");
  const Decision decision = check(0, evidence);
  update();
  return decision;
}

Evidence Scaler::measure(Loss loss, Tensors gradients) const {
  return Evidence::of(loss, cpu::census(gradients, 1 / scale()), gradients);
}

Evidence Scaler::unscale(Loss loss, Tensors gradients) const {
  if (parts_->setup.policy.scaling != Scaling::none) require_no_fp16_in_place(gradients);
  Evidence evidence =
      Evidence::of(loss, cpu::run(Pass::unscale, gradients, 1 / scale()), gradients);
  evidence.findings.unscaled = true;
  return evidence;
}

Decision Scaler::check(std::uint32_t optimizer, const Evidence& evidence) {
  const Setup& setup = parts_->setup;
  require_unchecked(parts_->journal.checked(), optimizer);
  if (setup.config.max_norm && !evidence.findings.measured) {
    throw UsageError("max_norm is set, but an overflow flag has no norm to clip by; give a census");
  }
  const Record record = parts_->core.check<Msm>(setup.policy, optimizer, evidence.findings);
  parts_->journal.write(setup, record, evidence.offender);
  if (state() == State::failed && setup.config.on_failure == OnFailure::raise) {
    throw TrainingFailed(parts_->journal.failure_report(setup));
  }
  return record.decision;
}

void Scaler::update() {
  if (state() == State::failed) return;
  require_checked(parts_->journal.checked());
  parts_->journal.write(parts_->setup, parts_->core.update<Msm>(parts_->setup.policy));
}

void Scaler::set_scale(double scale) {
  const Policy& policy = parts_->setup.policy;
  const std::int32_t exponent = requested_exponent(parts_->journal.checked(), policy, scale);
  parts_->journal.write(parts_->setup, parts_->core.reseed<Msm>(policy, exponent));
}

bool Scaler::repair() {
  require_between_steps(parts_->journal.checked(), "repair");
  const Record record = parts_->core.repair<Msm>(parts_->setup.policy);
  parts_->journal.write(parts_->setup, record);
  return record.kind == Record::Kind::repair;
}

void Scaler::reconfigure(const Config& config) {
  require_between_steps(parts_->journal.checked(), "reconfigure");
  Setup setup(config, parts_->setup.sink);
  setup.find_origin = parts_->setup.find_origin;
  parts_->setup = std::move(setup);
  adapt(parts_->core, parts_->setup);
}

void Scaler::adopt(double scale, std::int32_t clean_steps) {
  const Policy& policy = parts_->setup.policy;
  const bool dynamic = policy.scaling == Scaling::dynamic;
  const std::int32_t exponent =
      dynamic ? nearest_exponent("the adopted scale", scale) : policy.init_exponent;
  reset();
  parts_->core.reseed<Msm>(policy, exponent);
  parts_->core.classic.clean_steps = clamped(clean_steps, 0, count_limit);
}

void Scaler::reset() {
  parts_->core.reset<Msm>(parts_->setup.policy);
  parts_->journal = {};
}

void Scaler::find_origins_with(OriginFinder finder) {
  parts_->setup.find_origin = std::move(finder);
}

std::string Scaler::checkpoint() const { return save(*parts_); }

void Scaler::restore(std::string_view checkpoint) {
  static_cast<Snapshot&>(*parts_) = load(checkpoint, parts_->setup);
}

std::pair<float, float> Scaler::bounds() const {
  const Policy& policy = parts_->setup.policy;
  return {power_of_two(policy.min_exponent), power_of_two(policy.max_exponent)};
}

State Scaler::state() const { return parts_->core.state; }
Cause Scaler::cause() const { return parts_->core.memory.cause; }
bool Scaler::in_step() const { return parts_->journal.check_count > 0; }
bool Scaler::warns(Warning warning) const { return parts_->journal.warns(warning); }
std::uint64_t Scaler::steps() const { return parts_->core.steps; }
std::uint64_t Scaler::skips() const { return parts_->core.skips; }
std::int32_t Scaler::clean_steps() const { return parts_->core.classic.clean_steps; }

}  // namespace scalekeeper
