// The gradient ranges of a real training run, one row for each step. docs/policy.md has the format.
#pragma once

#include <istream>
#include <vector>

namespace scalekeeper::analysis {

struct TraceRow {
  double loss;
  double grad_amax;  // Of the unscaled parameter gradients.
  double grad_norm;
  double backward_amax;  // Of everything that the backward pass holds in fp16.
  double u01;            // log2 of percentiles of those magnitudes.
  double u10;
  double u50;

  // The share of nonzero fp16 values that a scale of 2^exponent flushes to zero.
  [[nodiscard]] double flushed_share(int exponent) const;

  bool operator==(const TraceRow&) const = default;
};

using Trace = std::vector<TraceRow>;

// Reads CSV of up to 20 million rows. Throws InputError, which names the line.
Trace read_trace(std::istream& in);

}  // namespace scalekeeper::analysis
