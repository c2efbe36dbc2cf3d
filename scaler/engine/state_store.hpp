// Knows where the ledger lives, on the host or on a GPU, and turns its entries into reports.
#pragma once

#include <array>
#include <memory>
#include <optional>

#include "scaler/engine/gpus.hpp"
#include "scaler/scaler_parts.hpp"

namespace scalekeeper::engine {

// Once a GPU has the ledger, its copy is the true one. The host then fetches it to read it, and
// stores it again after a change, so a graph that was captured earlier stays right.
class StateStore {
 public:
  StateStore(const Config& config, ReportSink reports, StepSink steps);

  void move_to(std::unique_ptr<DeviceLedger> device);
  [[nodiscard]] const DeviceLedger* device() const { return device_.get(); }
  // For a call that changes the ledger on the GPU.
  DeviceLedger& enqueue();

  // Throws UsageError if the optimizer was checked since the last update.
  [[nodiscard]] Check begin_check(std::uint32_t optimizer, Writer writer) const;
  void count_check(std::uint32_t optimizer) { checked_ |= machine::bit(optimizer); }
  Outcome decide_on_host(const Check& check, const Census& census, const TensorName& offender,
                         const Ranks* ranks);
  void watch(Watched what, double value);
  void update();

  void note(Mark mark) { notes_ |= 1U << mark.index; }
  // The scale has not moved since the mark was noted.
  [[nodiscard]] bool is_present(Mark mark) const;
  float catch_up(Mark mark, bool all);

  void poll();
  void flush();
  // Throws if the run has failed: at `once`, or else when every rank's host knows of it.
  void raise_failure(bool once = false);

  const Scaler& read();
  void edit(const std::function<void(Scaler&)>& change);
  // As of the last entry that was delivered. Only its state and warnings are kept up to date.
  [[nodiscard]] const Scaler& last_heard() const { return scaler_; }
  [[nodiscard]] const Setup& setup() const { return parts_.setup; }
  [[nodiscard]] machine::Optimizers checked() const { return checked_; }

  std::array<std::optional<Decision>, max_optimizers> decisions{};

 private:
  template <class Change>
  auto change_ledger(const Change& change);
  void deliver(const Dispatch& dispatch);
  void deliver(const Entry& entry);

  Scaler scaler_;
  Scaler::Parts& parts_;
  Ledger ledger_;
  StepSink steps_;
  std::unique_ptr<DeviceLedger> device_;
  bool stale_ = false;     // The GPU's ledger may differ from the host's.
  bool captured_ = false;  // A replay can change it at any time.
  machine::Optimizers checked_ = 0;
  std::uint32_t notes_ = 0;  // Marks to be set before the scale next moves.
  std::uint64_t polls_ = 0;
  std::uint64_t delivered_ = 0;  // Of the GPU's entries.
  std::uint64_t failure_due_ = 0;
  std::optional<std::uint64_t> mismatch_due_;
};

}  // namespace scalekeeper::engine
