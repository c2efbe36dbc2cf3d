#pragma once

#include <functional>

namespace scalekeeper::emulator {

// Runs `body` once for each thread of each block. Blocks run one at a time in a shuffled order.
// A block's threads are fibers, shuffled again at each barrier, so a missing barrier gives a wrong
// result. Memory is always coherent, so a missing fence does not.
void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& body);

}  // namespace scalekeeper::emulator
