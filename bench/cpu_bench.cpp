// Each CPU pass beside a plain threaded loop that moves the same bytes and computes nothing.
#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <numeric>

#include "bench/workload.hpp"
#include "kernels/scalar.hpp"
#include "scalekeeper/scaler.hpp"

#ifdef __x86_64__
#define WIDEST_VECTORS __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define WIDEST_VECTORS
#endif

namespace scalekeeper::bench {
namespace {

using Word = std::uint32_t;
constexpr std::size_t piece_words = 1 << 16;

struct Job {
  const char* name;
  Pass pass;
  float fill;
  bool masters;
};

WIDEST_VECTORS Word read_words(const Word* words, std::size_t count) {
  Word all = 0;
#pragma omp simd reduction(| : all) simdlen(32)
  for (std::size_t i = 0; i < count; ++i) all |= words[i];
  return all;
}

// Flips the signs of fp32 values, so that the data stays as ordinary as it was.
WIDEST_VECTORS void rewrite_words(Word* words, std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) words[i] ^= 0x80000000;
}

void plain_loop(std::vector<Word>& words, bool writes) {
#pragma omp parallel for
  for (std::size_t at = 0; at < words.size(); at += piece_words) {
    const std::size_t count = std::min(piece_words, words.size() - at);
    if (writes) {
      rewrite_words(&words[at], count);
    } else {
      benchmark::DoNotOptimize(read_words(&words[at], count));
    }
  }
}

double seconds(const auto& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

void time_pass(benchmark::State& state, const Shape& shape, DType dtype, const Job& job) {
  const std::size_t total = std::reduce(shape.counts.begin(), shape.counts.end());
  std::vector<Word> data(total * size_of(dtype) / sizeof(Word));
  std::vector<Word> masters(job.masters ? total : 0);
  constexpr std::size_t period = 1000;
  for (std::size_t i = 0; i < period; ++i)
    scalar::store(dtype, data.data(), i, job.fill * std::sin(static_cast<float>(i)));
  for (std::size_t i = period / 2; i < data.size(); ++i) data[i] = data[i - (period / 2)];

  std::vector<Tensor> tensors;
  std::size_t at = 0;
  for (const std::size_t count : shape.counts) {
    float* master = job.masters ? reinterpret_cast<float*>(&masters[at]) : nullptr;
    tensors.push_back({&data[at * size_of(dtype) / sizeof(Word)], count, dtype, "", master});
    at += count;
  }
  // A written byte counts twice, as the CPU reads its cache line first.
  const bool in_place = job.pass == Pass::write_back || (job.pass != Pass::census && !job.masters);
  const bool to_masters = job.masters && takes_census(job.pass);
  const std::size_t bytes =
      sizeof(Word) * ((data.size() * (in_place ? 2 : 1)) + (masters.size() * (to_masters ? 2 : 1)));
  const auto kernel = [&] { benchmark::DoNotOptimize(cpu::run(job.pass, tensors, -1)); };
  const auto plain = [&] {
    plain_loop(data, in_place);
    if (job.masters) plain_loop(masters, to_masters);
  };
  time_beside(state, bytes, [&] { return seconds(kernel); }, [&] { return seconds(plain); });
}

void time_policy_step(benchmark::State& state) {
  Scaler scaler({.max_norm = 1});
  for ([[maybe_unused]] const auto turn : state) {
    const float peak = scaler.scale() / 8;
    benchmark::DoNotOptimize(scaler.step(
        Evidence::of(2.5, {.sum_squares = 9 * peak * peak, .max_abs = peak, .first = {}})));
  }
}

void register_all() {
  for (const Shape& shape : shapes()) {
    for (const Job job : {Job{"census", Pass::census, 100, false},
                          {"census_all_nan", Pass::census, NAN, false},
                          {"multiply", Pass::multiply, 100, false},
                          {"unscale", Pass::unscale, 100, false},
                          {"unscale_to_masters", Pass::unscale, 100, true},
                          {"accumulate", Pass::accumulate, 100, true},
                          {"refresh", Pass::refresh, 100, true},
                          {"write_back", Pass::write_back, 100, true}}) {
      for (const DType dtype : {DType::fp16, DType::bf16, DType::fp32}) {
        if (job.masters && dtype == DType::fp32) continue;
        const std::string name = std::string(job.name) + "/" + shape.name + "/" + name_of(dtype);
        benchmark::RegisterBenchmark(name.c_str(), time_pass, shape, dtype, job)
            ->UseManualTime()
            ->Iterations(shape.counts.front() > 1'000'000 ? 25 : 300)
            ->Unit(benchmark::kMicrosecond);
      }
    }
  }
  benchmark::RegisterBenchmark("policy_step", time_policy_step);
}

}  // namespace
}  // namespace scalekeeper::bench

int main(int argc, char** argv) {
  scalekeeper::bench::register_all();
  return scalekeeper::bench::run_all(argc, argv);
}
