#include "kernels/emulator/grid.hpp"

#include <cuda_runtime.h>

#include <algorithm>
#include <boost/context/fiber.hpp>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <numeric>
#include <random>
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
                                body_ = nullptr;
                                pause();
                              }
                            });
  }

  void assign(const std::function<void()>& body) { body_ = &body; }
  [[nodiscard]] bool finished() const { return body_ == nullptr; }

  // Runs until the next barrier, or the end of the body.
  void resume() { switch_to(own_stack_, nullptr); }
  void pause() { switch_to(scheduler_stack_, &scheduler_stack_); }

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

}  // namespace

void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& body) {
  static std::minstd_rand random;  // NOLINT(cert-msc32-c,cert-msc51-cpp): runs must repeat
  while (pool().size() < threads) pool().emplace_back();
  std::vector<unsigned> block_order = indices(blocks);
  std::vector<unsigned> thread_order = indices(threads);
  std::ranges::shuffle(block_order, random);
  gridDim = blocks;
  for (const unsigned block : block_order) {
    blockIdx = block;
    for (const unsigned t : thread_order) pool()[t].assign(body);
    for (unsigned finished = 0; finished < threads;) {
      std::ranges::shuffle(thread_order, random);
      for (const unsigned t : thread_order) {
        threadIdx = t;
        pool()[t].resume();
        finished += pool()[t].finished() ? 1 : 0;
      }
      if (finished != 0 && finished != threads) {
        std::fputs("emulator: only some threads of a block reached a barrier\n", stderr);
        std::abort();
      }
    }
  }
}

}  // namespace scalekeeper::emulator

void __syncthreads() { scalekeeper::emulator::pool()[threadIdx.x].pause(); }  // NOLINT: CUDA's name
