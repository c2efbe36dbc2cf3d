// Cuts a list of tensors into slices, runs them on several threads, and merges them in order.
// The cuts depend on the shapes alone, so the norm has the same bits on any number of threads.
#include <omp.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>

#include "kernels/arguments.hpp"
#include "kernels/cpu/helpers.hpp"
#include "kernels/cpu/slice.hpp"
#include "scalekeeper/kernels.hpp"

namespace scalekeeper::cpu {
namespace {

// Enough to balance any socket's threads, and few enough for the results to live on the stack.
constexpr std::size_t max_slices = 256;
// Below this, waking a thread costs more than the slice.
constexpr std::size_t min_slice_cost = 8 * block_values;
// Starting on a tensor costs about as much as this many values.
constexpr std::size_t tensor_cost = 128;
// PyTorch runs a tensor of up to this many values on one thread, and opens no OpenMP region for it.
constexpr std::size_t small_tensor = 32768;
// The values in larger tensors that are worth a region. Its threads are then awake already.
constexpr std::size_t min_openmp_values = std::size_t{1} << 18;
// The values that are worth waking a helper for, and each further one.
constexpr std::size_t values_per_helper = std::size_t{1} << 19;
// Results of more values than this leave the cache before they are used, so they may bypass it.
constexpr std::size_t cached_values = std::size_t{1} << 24;

using Cuts = std::array<Cursor, max_slices + 1>;

// Returns the number of slices. Every slice but the last costs at least a 256th of the total.
std::size_t cut(Tensors tensors, Cuts& cuts) {
  std::size_t total = 0;
  for (const Tensor& tensor : tensors) total += tensor.count + tensor_cost;
  const std::size_t quota = std::max(min_slice_cost, (total / max_slices) + 1);

  std::size_t slices = 0;
  std::size_t cost = 0;
  cuts[0] = {0, 0};
  for (std::size_t t = 0; t < tensors.size(); ++t) {
    for (std::size_t index = 0; index < tensors[t].count;) {
      if (cost >= quota) {
        cuts[++slices] = {t, index};
        cost = 0;
      }
      const std::size_t blocks = (quota - cost + block_values - 1) / block_values;
      const std::size_t taken = std::min(blocks * block_values, tensors[t].count - index);
      index += taken;
      cost += taken;
    }
    cost += tensor_cost;
  }
  cuts[++slices] = {tensors.size(), 0};
  return slices;
}

class SlicedPass final : public SharedWork {
 public:
  explicit SlicedPass(const Task& task) : task_(task), slices_(cut(task.tensors, cuts_)) {}

  // A thread starts with the same slices in every pass: on a CPU of several dies, writing what
  // another thread has just read can take nine times as long. Then it takes what the others have
  // not reached, from the far end, in case their cores are busy.
  void join(int thread, int threads) override {
    // A multiplication follows a census, whose end is still in the cache.
    const bool backwards = task_.pass == Pass::multiply;
    const std::size_t share = backwards ? threads - 1 - thread : thread;
    const std::size_t begin = slices_ * share / threads;
    const std::size_t own = (slices_ * (share + 1) / threads) - begin;
    for (std::size_t turn = 0; turn < slices_; ++turn) {
      const std::size_t place = (begin + (turn < own ? turn : slices_ - 1 - turn + own)) % slices_;
      const std::size_t s = backwards ? slices_ - 1 - place : place;
      if (taken_[s].test() || taken_[s].test_and_set()) continue;
      parts_[s] = run_slice({task_, cuts_[s], cuts_[s + 1]});
    }
  }

  [[nodiscard]] Census census() const {
    Census census;
    for (std::size_t s = 0; s < slices_; ++s) census = merge(census, parts_[s]);
    return census;
  }

 private:
  Task task_;
  Cuts cuts_;
  std::size_t slices_;
  std::array<std::atomic_flag, max_slices> taken_;
  std::array<Census, max_slices> parts_;
};

}  // namespace

Census run(Pass pass, Tensors tensors, float multiplier, Checksums* checksums) {
  require_valid(pass, tensors);
  require_finite(multiplier);
  std::size_t values = 0;
  std::size_t values_in_large = 0;
  for (const Tensor& tensor : tensors) {
    values += tensor.count;
    if (tensor.count > small_tensor) values_in_large += tensor.count;
  }
  if (checksums != nullptr && !checksums->begin(pass, tensors)) checksums = nullptr;
  const Task task{pass, tensors, multiplier, values > cached_values, checksums};
  if (values < min_openmp_values) return run_slice({task, {0, 0}, {tensors.size(), 0}});

  SlicedPass work(task);
  if (values_in_large >= min_openmp_values) {
#pragma omp parallel
    work.join(omp_get_thread_num(), omp_get_num_threads());
  } else {
    const std::size_t wanted = 1 + (values / values_per_helper);
    run_with_helpers(work, static_cast<int>(lesser<std::size_t>(wanted, omp_get_max_threads())));
  }
  return work.census();
}

}  // namespace scalekeeper::cpu
