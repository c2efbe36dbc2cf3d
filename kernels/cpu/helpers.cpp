#include "kernels/cpu/helpers.hpp"

#include <pthread.h>

#include <condition_variable>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>

namespace scalekeeper::cpu {
namespace {

class Helpers {
 public:
  void run(SharedWork& work, int threads) {
    if (!offer(work, threads)) {
      work.join(0, 1);
      return;
    }
    for (int helper = 1; helper < threads; ++helper) offered_.notify_one();
    work.join(0, threads);
    std::unique_lock lock(mutex_);
    joined_ = threads_;  // Those that wake from now on are too late.
    left_.wait(lock, [&] { return working_ == 0; });
    work_ = nullptr;
  }

 private:
  bool offer(SharedWork& work, int threads) {
    const std::scoped_lock lock(mutex_);
    if (work_ != nullptr) return false;
    try {
      for (; started_ < threads - 1; ++started_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      return false;  // The process may start no more threads.
    }
    work_ = &work;
    threads_ = threads;
    joined_ = 1;
    return true;
  }

  [[noreturn]] void serve() {
    std::unique_lock lock(mutex_);
    for (;;) {
      offered_.wait(lock, [&] { return joined_ < threads_; });
      const int thread = joined_++;
      ++working_;
      lock.unlock();
      work_->join(thread, threads_);
      lock.lock();
      if (--working_ == 0) left_.notify_one();
    }
  }

  std::mutex mutex_;
  std::condition_variable offered_;
  std::condition_variable left_;
  SharedWork* work_ = nullptr;
  int started_ = 0;
  int threads_ = 0;
  int joined_ = 0;
  int working_ = 0;
};

// Never destroyed, since its threads outlive main. A forked child has none of them, and starts
// anew.
Helpers& helpers() {
  static Helpers* const all = [] {
    pthread_atfork(nullptr, nullptr, [] { std::construct_at(&helpers()); });
    return new Helpers;
  }();
  return *all;
}

// So that no fork can come in the middle of the initialisation above.
[[maybe_unused]] const Helpers& made_on_loading = helpers();

}  // namespace

void run_with_helpers(SharedWork& work, int threads) { helpers().run(work, threads); }

}  // namespace scalekeeper::cpu
