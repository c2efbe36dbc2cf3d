// How the ranks of a job exchange their findings: one all-gather of a few hundred bytes a check.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "scalekeeper/evidence.hpp"

namespace scalekeeper {

// What one rank sends.
struct Share {
  Evidence evidence;
  std::int32_t exponent = 0;  // Of its scale.
  bool has_gradients = true;
  bool waits = false;  // Its host learns of the decision at once.
};

// Both buffers are in the memory of the place that decides: a GPU's or the host's.
struct Ranks {
  std::uint32_t rank = 0;  // As messages name it.
  std::uint32_t count = 1;
  Layout layout = Layout::shards;
  Share* mine = nullptr;
  const Share* all = nullptr;  // `count` of them.
  // Gathers every rank's `mine` into `all`, in the same order everywhere. On a GPU it is ordered on
  // the step's stream, and need not wait.
  std::function<void()> gather{};
};

}  // namespace scalekeeper
