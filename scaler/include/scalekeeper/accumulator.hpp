#pragma once

#include <vector>

#include "scalekeeper/scaler.hpp"

namespace scalekeeper {

// Sums the gradients of a step's micro-batches into their fp32 masters, unscaled, so that the sum
// never has to fit in fp16.
//
//   for (const Batch& micro : batch) accumulator.add(scaler, train(micro), gradients);
//   const auto decision = scaler.step(accumulator.finish(scaler));
//   if (decision.apply()) cpu::multiply(accumulator.masters(), decision.multiplier);
class Accumulator {
 public:
  // The first call of a step overwrites the masters. Every tensor needs one, the same each time.
  void add(const Scaler& scaler, Loss loss, Tensors gradients);

  // Ends the step. Reads the masters for their norm, so all-reduce them first if ranks share them.
  [[nodiscard]] Evidence finish(const Scaler& scaler);

  // The sums, as fp32 tensors.
  [[nodiscard]] Tensors masters() const { return masters_; }

 private:
  bool started_ = false;
  Evidence evidence_;
  std::vector<Tensor> masters_;
};

}  // namespace scalekeeper
