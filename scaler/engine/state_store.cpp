#include "scaler/engine/state_store.hpp"

#include <fmt/core.h>

#include <utility>

#include "scaler/call_order.hpp"
#include "scaler/machine/msm.hpp"

namespace scalekeeper::engine {

StateStore::StateStore(const Config& config, ReportSink reports, StepSink steps)
    : scaler_(config, std::move(reports)),
      parts_(*scaler_.parts_),
      ledger_{.core = parts_.core},
      steps_(std::move(steps)) {}

template <class Change>
auto StateStore::change_ledger(const Change& change) {
  read();
  ledger_.note(std::exchange(notes_, 0));
  const auto result = change();
  parts_.core = ledger_.core;
  if (device_) device_->store(setup().policy, ledger_);
  return result;
}

void StateStore::move_to(std::unique_ptr<DeviceLedger> device) {
  change_ledger([&] {
    device_ = std::move(device);
    delivered_ = 0;
    return captured_ = false;
  });
}

DeviceLedger& StateStore::enqueue() {
  stale_ = true;
  captured_ = captured_ || device_->capturing();
  return *device_;
}

Check StateStore::begin_check(std::uint32_t optimizer, Writer writer) const {
  require_unchecked(checked_, optimizer);
  return {.optimizer = optimizer,
          .writer = writer,
          .max_norm = setup().policy.max_norm,
          .polls = polls_};
}

Outcome StateStore::decide_on_host(const Check& check, const Census& census,
                                   const TensorName& offender, const Ranks* ranks) {
  const Outcome outcome = change_ledger([&] {
    const Share mine = ledger_.share(check, census, offender);
    if (ranks == nullptr) return ledger_.decide<machine::Msm>(setup().policy, check, &mine, 1);
    *ranks->mine = mine;
    ranks->gather();
    return ledger_.decide<machine::Msm>(setup().policy, check, ranks->all, ranks->count);
  });
  if (outcome.entry.trouble != Trouble::no_gradients) count_check(check.optimizer);
  deliver(outcome.entry);
  return outcome;
}

void StateStore::watch(Watched what, double value) {
  if (device_) {
    enqueue().watch(what, nullptr, value);
  } else {
    ledger_.watch(what, value);
  }
}

void StateStore::update() {
  if (std::exchange(checked_, 0) == 0) return;
  if (stale_) {
    enqueue().update(std::exchange(notes_, 0));
  } else {
    deliver(
        Entry{change_ledger([&] { return ledger_.core.update<machine::Msm>(setup().policy); })});
  }
  poll();
}

bool StateStore::is_present(Mark mark) const {
  return mark.index <= Mark::backward().index && (notes_ >> mark.index & 1) != 0;
}

float StateStore::catch_up(Mark mark, bool all) {
  return change_ledger([&] { return ledger_.catch_up(mark, all); });
}

void StateStore::poll() {
  if (device_ && device_->capturing()) return;
  ++polls_;
  if (stale_) device_->poll([this](const Dispatch& dispatch) { deliver(dispatch); });
  raise_failure();
}

void StateStore::flush() {
  if (device_) device_->flush([this](const Dispatch& dispatch) { deliver(dispatch); });
}

void StateStore::raise_failure(bool once) {
  if (mismatch_due_ && (once || polls_ >= *mismatch_due_)) {
    mismatch_due_.reset();
    throw UsageError(
        "the ranks have different loss scales, so a step was skipped. Every rank must load the "
        "same scaler state, and make the same calls of update()");
  }
  if (scaler_.state() == State::failed && setup().config.on_failure == OnFailure::raise &&
      (once || polls_ >= failure_due_)) {
    failure_due_ = 0;
    checked_ = 0;
    throw TrainingFailed(parts_.journal.failure_report(setup()));
  }
}

const Scaler& StateStore::read() {
  if (!stale_) return scaler_;
  if (device_->capturing()) {
    throw UsageError("this call must wait for the GPU, so it cannot be captured in a CUDA graph");
  }
  flush();  // Earlier work may have been on another stream.
  device_->poll([](const Dispatch& /*none is left*/) {});
  device_->flush([this](const Dispatch& dispatch) {
    deliver(dispatch);
    ledger_ = dispatch.ledger;
  });
  parts_.core = ledger_.core;
  stale_ = captured_;
  return scaler_;
}

void StateStore::edit(const std::function<void(Scaler&)>& change) {
  change_ledger([&] {
    change(scaler_);
    ledger_.core = parts_.core;
    return checked_ = parts_.journal.checked();
  });
  if (scaler_.state() != State::failed) failure_due_ = 0;
}

void StateStore::deliver(const Dispatch& dispatch) {
  const Ring& ring = dispatch.ring;
  if (ring.written - delivered_ > Ring::capacity) {
    delivered_ = ring.written - Ring::capacity;
    parts_.journal.check_count = 0;
    setup().notify(0, fmt::format("the reports of some steps before step {} were lost; call "
                                  "poll() after each replay of a graph",
                                  ring.entries[delivered_ % Ring::capacity].record.step + 1));
  }
  for (; delivered_ < ring.written; ++delivered_) {
    deliver(ring.entries[delivered_ % Ring::capacity]);
  }
}

void StateStore::deliver(const Entry& entry) {
  const Record& record = entry.record;
  if (entry.trouble == Trouble::scales_differ && !mismatch_due_) mismatch_due_ = entry.due;
  if (record.kind == Record::Kind::nothing) return;
  parts_.core.state = record.state_after;
  if (record.kind == Record::Kind::check) decisions[record.optimizer] = record.decision;
  if (record.state_after == State::failed) failure_due_ = entry.due;

  Journal& journal = parts_.journal;
  const std::uint32_t checks = journal.check_count;
  journal.write(setup(), record, entry.offender);
  if (!steps_ || journal.check_count > 0) return;
  StepSummary summary{.step = record.step,
                      .several_optimizers = journal.optimizers > 1,
                      .decision = {},
                      .loss = {},
                      .scale = power_of_two(record.exponent_after),
                      .state = record.state_after};
  for (std::size_t n = 0; n < all_warnings.size(); ++n) {
    summary.warnings |= (journal.warns(all_warnings[n]) ? 1U : 0U) << n;
  }
  const auto tell = [&](const Record& check) {
    summary.optimizer = check.optimizer;
    summary.decision = check.decision;
    summary.loss = check.findings.loss;
    steps_(summary);
  };
  for (std::uint32_t n = 0; n < checks; ++n) tell(journal.checks[n].record);
  if (record.kind == Record::Kind::check) tell(record);
}

}  // namespace scalekeeper::engine
