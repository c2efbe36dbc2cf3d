// Threads that help with a piece of work if they wake in time.
//
// An OpenMP region waits for every thread of its team. That takes milliseconds when a core is busy,
// and for ever in a forked child. Here the caller waits only for helpers that have begun.
#pragma once

namespace scalekeeper::cpu {

// Work that any number of threads can share: `join` returns once no piece is left to start.
class SharedWork {
 public:
  // `thread` is below `threads`, and no two callers have the same.
  virtual void join(int thread, int threads) = 0;

 protected:
  SharedWork() = default;
  ~SharedWork() = default;
};

// Joins `work` as thread 0, with up to `threads - 1` helpers, and returns when it is all done.
// Helpers start on first use and sleep between calls. They serve one caller at a time.
void run_with_helpers(SharedWork& work, int threads);

}  // namespace scalekeeper::cpu
