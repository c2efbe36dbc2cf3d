// Cuts a list of tensors into slices, runs them on OpenMP's threads, and merges them in order.
// The cuts depend on the shapes alone, so the norm has the same bits on any number of threads.
#include <omp.h>

#include <algorithm>
#include <array>
#include <cstddef>

#include "kernels/arguments.hpp"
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

}  // namespace

Census run(Pass pass, Tensors tensors, float multiplier) {
  require_valid(pass, tensors);
  require_finite(multiplier);
  Cuts cuts;
  const std::size_t slices = cut(tensors, cuts);
  const auto run_one = [&](std::size_t s) {
    return run_slice({pass, tensors, multiplier, cuts[s], cuts[s + 1]});
  };
  if (slices == 1) return run_one(0);

  std::array<Census, max_slices> parts;
#pragma omp parallel
  {
    // A thread has the same slices in every pass: on a CPU of several dies, writing what another
    // thread has just read can take nine times as long.
    const auto start_of = [&](int thread) { return slices * thread / omp_get_num_threads(); };
    const std::size_t begin = start_of(omp_get_thread_num());
    const std::size_t end = start_of(omp_get_thread_num() + 1);
    for (std::size_t turn = 0; turn < end - begin; ++turn) {
      // A multiplication follows a census, whose end is still in the cache.
      const std::size_t s = pass == Pass::multiply ? end - 1 - turn : begin + turn;
      parts[s] = run_one(s);
    }
  }

  Census census;
  for (std::size_t s = 0; s < slices; ++s) census = merge(census, parts[s]);
  return census;
}

}  // namespace scalekeeper::cpu
