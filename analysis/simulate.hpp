// Replays a trace through the real scaler. A skip does not change later rows.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "analysis/trace.hpp"
#include "scalekeeper/scaler.hpp"

namespace scalekeeper::analysis {

// What overflows besides the values that the trace records.
struct Variant {
  std::string_view name;
  double unseen;  // Some activation gradient is this many times larger.
  double cap;     // Any scale from this on overflows.

  // The lowest scale at which the step overflows.
  [[nodiscard]] double overflow_scale(const TraceRow& row) const;
  // All that a scaler may see of the step.
  [[nodiscard]] Evidence evidence(const TraceRow& row, double scale) const;
};

inline constexpr std::array variants{Variant{"plain", 1, 0x1p127}, Variant{"hidden", 32, 0x1p127},
                                     Variant{"capped", 1, 65536}};

struct Contender {
  std::string name;
  Config config;
};

// PyTorch, DeepSpeed, Megatron and fairseq with their defaults, but never stopping at the floor.
std::vector<Contender> peers();

struct Replay {
  std::uint64_t skipped = 0;            // With every step after a failure.
  std::optional<double> flushed_share;  // The mean over applied steps, if there was one.
  Cause cause = Cause::none;
  std::vector<std::int8_t> exponents;  // Of the scale that each step used.
  std::vector<bool> applied;
};

Replay replay(const Trace& trace, const Variant& variant, Config config, ReportSink sink = nullptr);

struct Totals {
  std::uint64_t skipped = 0;
  std::optional<double> flushed_share;  // The mean over traces, if all of them trained.
};

Totals total(const std::vector<Replay>& replays);

}  // namespace scalekeeper::analysis
