#include "kernels/emulator/grid.hpp"

#include <cuda_runtime.h>

#include <algorithm>
#include <boost/context/fiber.hpp>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <numeric>
#include <random>
#include <span>
#include <vector>

// AddressSanitizer must be told of each change of stack. These are null when it is not linked.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" [[gnu::weak]] void __sanitizer_start_switch_fiber(void**, const void*, std::size_t);
extern "C" [[gnu::weak]] void __sanitizer_finish_switch_fiber(void*, const void**, std::size_t*);
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

namespace scalekeeper::emulator {
namespace {

namespace context = boost::context;

struct Stack {
  const void* bottom = nullptr;
  std::size_t size = 0;
};

enum class Stop : std::uint8_t { exchange, barrier, end };

// One CUDA thread. It lives as long as the process, and runs one kernel body after another.
class Thread {
 public:
  Thread() {
    context::fixedsize_stack allocator(std::size_t{128} << 10);
    const context::stack_context stack = allocator.allocate();
    own_stack_ = {static_cast<char*>(stack.sp) - stack.size, stack.size};
    other_ = context::fiber(std::allocator_arg, context::preallocated(stack.sp, stack.size, stack),
                            allocator, [this](context::fiber&& scheduler) -> context::fiber {
                              other_ = std::move(scheduler);
                              arrive(nullptr, &scheduler_stack_);
                              for (;;) {
                                (*body_)();
                                pause(Stop::end);
                              }
                            });
  }

  void assign(const std::function<void()>& body) { body_ = &body; }

  Stop resume() {
    switch_to(own_stack_, nullptr);
    return stop_;
  }

  void pause(Stop stop) {
    stop_ = stop;
    switch_to(scheduler_stack_, &scheduler_stack_);
  }

 private:
  static void arrive(void* saved, Stack* left) {
    if (__sanitizer_finish_switch_fiber == nullptr) return;
    Stack from;
    __sanitizer_finish_switch_fiber(saved, &from.bottom, &from.size);
    if (left != nullptr) *left = from;
  }

  void switch_to(Stack stack, Stack* back_from) {
    void* saved = nullptr;
    if (__sanitizer_start_switch_fiber != nullptr) {
      __sanitizer_start_switch_fiber(&saved, stack.bottom, stack.size);
    }
    other_ = std::move(other_).resume();
    arrive(saved, back_from);
  }

  context::fiber other_;  // Whichever of the thread and the scheduler is not running.
  Stack own_stack_;
  Stack scheduler_stack_;
  const std::function<void()>* body_ = nullptr;
  Stop stop_ = Stop::end;
};

// Never destroyed, as that would unwind the fibers.
std::deque<Thread>& pool() {
  static auto* threads = new std::deque<Thread>;
  return *threads;
}

std::vector<unsigned> indices(unsigned count) {
  std::vector<unsigned> all(count);
  std::iota(all.begin(), all.end(), 0U);
  return all;
}

std::minstd_rand random_order;  // NOLINT(cert-msc32-c,cert-msc51-cpp): runs must repeat
Lanes offered;
Lanes exchanged;

void require(bool holds, const char* otherwise) {
  if (holds) return;
  std::fprintf(stderr, "emulator: %s\n", otherwise);
  std::abort();
}

// Calls `run(member)` for each in a new order. All must stop for the same reason.
Stop run_shuffled(std::vector<unsigned>& members, const auto& run) {
  std::ranges::shuffle(members, random_order);
  const Stop stop = run(members.front());
  for (const unsigned member : std::span(members).subspan(1))
    require(run(member) == stop, "only some threads reached a barrier or an exchange");
  return stop;
}

// Runs until the block's next barrier, or the end.
Stop run_warp(unsigned first_thread, unsigned lane_count) {
  std::vector<unsigned> lanes = indices(lane_count);
  for (;; exchanged = offered) {
    const Stop stop = run_shuffled(lanes, [&](unsigned lane) {
      threadIdx = first_thread + lane;
      return pool()[threadIdx.x].resume();
    });
    if (stop != Stop::exchange) return stop;
    require(lane_count == warp_lanes, "an exchange in a warp that is not full");
  }
}

}  // namespace

void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& body) {
  while (pool().size() < threads) pool().emplace_back();
  for (unsigned t = 0; t < threads; ++t) pool()[t].assign(body);
  std::vector<unsigned> block_order = indices(blocks);
  std::vector<unsigned> warps = indices((threads + warp_lanes - 1) / warp_lanes);
  gridDim = blocks;
  run_shuffled(block_order, [&](unsigned block) {
    blockIdx = block;
    const auto run = [&](unsigned warp) {
      return run_warp(warp * warp_lanes, std::min(warp_lanes, threads - (warp * warp_lanes)));
    };
    Stop stop = Stop::barrier;
    while (stop == Stop::barrier) stop = run_shuffled(warps, run);
    return stop;
  });
}

const Lanes& exchange(unsigned mask, std::uint64_t value) {
  require(mask == 0xffffffff, "an exchange among only some lanes is not emulated");
  offered[threadIdx.x % warp_lanes] = value;
  pool()[threadIdx.x].pause(Stop::exchange);
  return exchanged;
}

}  // namespace scalekeeper::emulator

void __syncthreads() {  // NOLINT: CUDA's name
  scalekeeper::emulator::pool()[threadIdx.x].pause(scalekeeper::emulator::Stop::barrier);
}
