// Chooses the passes of a check, so that the gradients cross memory as few times as they can.
#pragma once

#include <optional>

#include "scaler/engine/ledger.hpp"

namespace scalekeeper::engine {

// What the choice depends on.
struct Circumstances {
  bool scaled;  // The scale may be other than 1.
  bool masters;
  bool fp16;          // Some values would be written in fp16.
  bool clipped_last;  // The best guess at whether this step will be.
  bool on_gpu;
};

// Sets whether the census also unscales, and whether a pass that multiplies may have to follow.
inline void plan_passes(Check& check, const Circumstances& given) {
  const bool clips = check.max_norm > 0;
  const bool folds = check.writer == Writer::optimizer;
  const bool writes = check.writer != Writer::nobody && (given.scaled || given.masters);
  // Clipping needs the norm before it can write. On a GPU, a fused optimizer writes the gradients
  // back whatever it is given, and a list that has turned to its masters must be sent anew.
  const bool census_alone = given.fp16 || (clips && given.clipped_last) ||
                            (given.on_gpu && (folds || (clips && given.masters)));
  const bool one_pass = writes && !census_alone;
  check.share.evidence.findings.unscaled = one_pass;
  check.multiplies = check.writer != Writer::nobody && (clips || (writes && !one_pass && !folds));
}

inline bool was_clipped(const std::optional<Decision>& last, double max_norm) {
  return !last || !(last->grad_norm + 1e-6 <= max_norm);
}

}  // namespace scalekeeper::engine
