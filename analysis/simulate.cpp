#include "analysis/simulate.hpp"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <utility>

namespace scalekeeper::analysis {
namespace {

Config classic(double init_scale, double min_scale, int window, int hysteresis) {
  return {.init_scale = init_scale,
          .min_scale = min_scale,
          .max_scale = 0x1p126,
          .patience = 1'000'000'000,
          .growth_interval = window,
          .hysteresis = hysteresis};
}

}  // namespace

Evidence Variant::evidence(const TraceRow& row, double scale) const {
  if (scale >= overflow_scale(row) || row.grad_amax * scale > FLT_MAX)
    return Evidence::of(row.loss, {.positive_inf = 1, .first = {}});
  const double norm = row.grad_norm * scale;
  return Evidence::of(row.loss, {.sum_squares = norm * norm,
                                 .max_abs = static_cast<float>(row.grad_amax * scale),
                                 .first = {}});
}

double Variant::overflow_scale(const TraceRow& row) const {
  return row.backward_amax > 0 ? std::min(65520 / (unseen * row.backward_amax), cap) : cap;
}

std::vector<Contender> peers() {
  return {{"pytorch", classic(0x1p16, 0x1p-126, 2000, 1)},
          {"deepspeed", classic(0x1p16, 1, 1000, 2)},
          {"megatron", classic(0x1p32, 1, 1000, 2)},
          {"fairseq", classic(0x1p7, 0x1p-13, 2048, 1)}};
}

Replay replay(const Trace& trace, const Variant& variant, Config config, ReportSink sink) {
  config.on_failure = OnFailure::return_decision;
  Scaler scaler(config, std::move(sink));
  Replay result;
  double flushed = 0;
  for (const TraceRow& row : trace) {
    const double scale = scaler.scale();
    const bool applied = scaler.step(variant.evidence(row, scale)).apply();
    result.exponents.push_back(static_cast<std::int8_t>(std::ilogb(scale)));
    result.applied.push_back(applied);
    result.skipped += applied ? 0 : 1;
    flushed += applied ? row.flushed_share(std::ilogb(scale)) : 0;
  }
  if (result.skipped < trace.size())
    result.flushed_share = flushed / static_cast<double>(trace.size() - result.skipped);
  result.cause = scaler.cause();
  return result;
}

Totals total(const std::vector<Replay>& replays) {
  Totals totals;
  double sum = 0;
  for (const Replay& each : replays) {
    totals.skipped += each.skipped;
    sum += each.flushed_share.value_or(NAN);
  }
  if (!std::isnan(sum) && !replays.empty())
    totals.flushed_share = sum / static_cast<double>(replays.size());
  return totals;
}

}  // namespace scalekeeper::analysis
