#pragma once

#include <array>
#include <cstdint>
#include <functional>

namespace scalekeeper::emulator {

inline constexpr unsigned warp_lanes = 32;
using Lanes = std::array<std::uint64_t, warp_lanes>;

// Runs `body` once for each thread of each block. Blocks run one at a time in a shuffled order, and
// so do a block's warps between barriers, and a warp's lanes between exchanges. So a missing
// barrier gives a wrong result. Memory is always coherent, so a missing fence does not.
void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& body);

// Waits for every lane of the calling thread's warp, and returns the value that each gave.
// Aborts unless `mask` names all 32, and all arrive.
const Lanes& exchange(unsigned mask, std::uint64_t value);

}  // namespace scalekeeper::emulator
