// Turns the core's records into reports and warnings. It runs on the host, also for a GPU's core.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "scalekeeper/report.hpp"
#include "scaler/core.hpp"
#include "scaler/reports/watch.hpp"

namespace scalekeeper {

// What a journal needs to know of its scaler.
struct Setup {
  Config config;
  Policy policy;
  ReportSink sink;
  OriginFinder find_origin;  // May be empty.

  // Throws ConfigError, and sends the config's notices to the sink.
  Setup(const Config& given, ReportSink given_sink);

  void notify(std::uint64_t step, std::string notice) const;
};

struct Journal {
  struct Entry {
    Record record;
    TensorName offender;
  };

  // This step's checks. A skip's report waits for the update, to tell what happened to the scale.
  std::array<Entry, max_optimizers> checks{};
  std::uint32_t check_count = 0;
  Entry failure;
  std::array<Watch, max_optimizers> watches{};
  std::uint32_t optimizers = 1;  // One more than the highest number seen.

  void write(const Setup& setup, const Record& record, const TensorName& offender = {});

  [[nodiscard]] Report failure_report(const Setup& setup) const;
  [[nodiscard]] bool warns(Warning warning) const;

  // Those of `checks`.
  [[nodiscard]] machine::Optimizers checked() const;

 private:
  [[nodiscard]] Report report_of(const Setup& setup, Report::Kind kind, const Record& record) const;
  [[nodiscard]] Report skip_report(const Setup& setup, const Entry& check) const;
  void close_step(const Setup& setup, const Record& end);
  void watch(const Setup& setup, const Record& check);
};

}  // namespace scalekeeper
