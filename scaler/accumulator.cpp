#include "scalekeeper/accumulator.hpp"

#include <algorithm>

#include "kernels/arguments.hpp"

namespace scalekeeper {

void Accumulator::add(const Scaler& scaler, Loss loss, Tensors gradients) {
  require_valid(Pass::accumulate, gradients);
  if (!started_) {
    masters_.clear();
    for (const Tensor& tensor : gradients) {
      masters_.push_back({tensor.master, tensor.count, DType::fp32, tensor.name});
    }
    evidence_ = scaler.unscale(loss, gradients);
    started_ = true;
    return;
  }
  if (!std::ranges::equal(gradients, masters_, [](const Tensor& tensor, const Tensor& master) {
        return tensor.master == master.data && tensor.count == master.count;
      })) {
    throw UsageError(
        "add() was given other masters than earlier in this step; call finish() first");
  }
  Findings& all = evidence_.findings;
  const Census census = merge(all.census, cpu::accumulate(gradients, 1 / scaler.scale()));
  evidence_ = Evidence::of(merge(all.loss, loss), census, gradients);
}

Evidence Accumulator::finish(const Scaler& scaler) {
  if (!started_) throw UsageError("finish() was called with no micro-batch; call add() first");
  started_ = false;
  // The maximum is that of one micro-batch, which is what had to fit in fp16. The norm is that of
  // the sum. A sum that is not finite although its parts were has gone wrong in the all-reduce.
  const Census parts = evidence_.findings.census;
  const Census sums = cpu::census(masters_);
  const bool spoiled_later = parts.offenders() == 0 && sums.offenders() > 0;
  Evidence evidence =
      spoiled_later ? Evidence::of(evidence_.findings.loss, sums, masters_) : evidence_;
  evidence.before_reduction(parts);
  evidence.findings.census.max_abs = parts.max_abs;
  evidence.findings.census.sum_squares = sums.sum_squares * scaler.scale() * scaler.scale();
  evidence.findings.unscaled = true;
  return evidence;
}

}  // namespace scalekeeper
