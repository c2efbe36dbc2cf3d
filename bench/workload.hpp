// The shapes that the benchmarks use, and how a kernel is timed beside its baseline.
#pragma once

#include <benchmark/benchmark.h>

#include <algorithm>
#include <cstddef>
#include <string>
#include <vector>

#include "scalekeeper/tensor.hpp"

namespace scalekeeper::bench {

struct Shape {
  std::string name;
  std::vector<std::size_t> counts;
};

inline std::vector<Shape> shapes() {
  constexpr std::size_t width = 768;
  Shape gpt2{"gpt2_124m", {50257 * width, 1024 * width, width, width}};
  for (int layer = 0; layer < 12; ++layer) {
    for (const std::size_t rows : {1, 1, 3 * 768, 3, 768, 1, 1, 1, 4 * 768, 4, 4 * 768, 1})
      gpt2.counts.push_back(rows * width);
  }
  return {gpt2,
          {"256x32K", std::vector<std::size_t>(256, 32768)},
          {"1000x256", std::vector<std::size_t>(1000, 256)}};
}

inline const char* name_of(DType dtype) {
  return dtype == DType::fp16 ? "fp16" : dtype == DType::bf16 ? "bf16" : "fp32";
}

// Each callable runs once and returns its seconds. They take turns, so that both meet the same
// machine. `of_plain` is the plain loop's median time over the kernel's.
void time_beside(benchmark::State& state, std::size_t bytes, const auto& kernel,
                 const auto& plain) {
  std::vector<double> ours;
  std::vector<double> theirs;
  for ([[maybe_unused]] const auto turn : state) {
    theirs.push_back(plain());
    state.SetIterationTime(ours.emplace_back(kernel()));
  }
  std::ranges::sort(ours);
  std::ranges::sort(theirs);
  state.counters["GB/s"] = static_cast<double>(bytes) / ours[ours.size() / 2] / 1e9;
  state.counters["of_plain"] = theirs[ours.size() / 2] / ours[ours.size() / 2];
}

inline int run_all(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  benchmark::RunSpecifiedBenchmarks();
  return 0;
}

}  // namespace scalekeeper::bench
