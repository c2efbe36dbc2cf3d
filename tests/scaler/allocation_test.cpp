#include <gtest/gtest.h>

#include <atomic>
#include <cmath>
#include <cstdlib>
#include <vector>

#include "scalekeeper/scaler.hpp"

namespace {
std::atomic<std::size_t> allocations;
}  // namespace

// NOLINTBEGIN(*-no-malloc)
[[gnu::noinline]] void* operator new(std::size_t size) {
  ++allocations;
  return std::malloc(size);
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t /*size*/) noexcept {
  std::free(memory);
}
// NOLINTEND(*-no-malloc)

namespace scalekeeper {
namespace {

TEST(Allocation, AStepTakesNoneWhetherAppliedSkippedOrReported) {
  std::vector<float> values(200'000, 1);
  const Tensor tensor{values.data(), values.size(), DType::fp32,
                      "a name that no small string could hold"};
  int reports = 0;
  Scaler scaler({.max_norm = 1}, [&](const Report&) { ++reports; });
  const std::size_t before = allocations;
  ASSERT_GT(before, 0U);
  for (int step = 0; step < 200; ++step) {
    values.back() = step % 9 == 0 ? NAN : 1;
    const Decision decision = scaler.step(step % 18 == 0 ? NAN : 1, {&tensor, 1});
    if (decision.apply()) cpu::multiply({&tensor, 1}, 1);
  }
  EXPECT_EQ(allocations, before);
  EXPECT_GT(reports, 23);
}

}  // namespace
}  // namespace scalekeeper
