#include "properties/kernels/kernel_case.hpp"

#include <fmt/format.h>
#include <hwy/aligned_allocator.h>
#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels/scalar.hpp"

namespace scalekeeper::properties {
namespace {

constexpr std::size_t line = 64;
constexpr std::byte poison{0xff};  // A NaN in every type.

struct Buffer {
  DType dtype;
  std::size_t offset;
  std::size_t count;

  [[nodiscard]] std::size_t bytes() const { return count * size_of(dtype); }
};

// Returns the size of the memory that holds them.
std::size_t lay_out(const KernelCase& input, std::vector<Buffer>& buffers) {
  std::size_t size = line;
  const auto add = [&](DType dtype, std::size_t skew, std::size_t count) {
    buffers.push_back({dtype, size + (skew * size_of(dtype)), count});
    size = ((buffers.back().offset + buffers.back().bytes()) / line + 2) * line;
  };
  for (const TensorCase& tensor : input.tensors) {
    add(tensor.dtype, tensor.skew, tensor.bits.size());
    if (tensor.master) add(DType::fp32, tensor.master_skew, tensor.bits.size());
  }
  return size;
}

std::string describe(const Census& census) {
  return fmt::format("+Inf {}, -Inf {}, NaN {}, overflowing {}, max {}, norm {}, first {}:{}:{}",
                     census.positive_inf, census.negative_inf, census.nan, census.overflowing,
                     census.max_abs, census.norm(), census.first.rank, census.first.tensor,
                     census.first.index);
}

}  // namespace

KernelResult run_case(const Backend& backend, const KernelCase& input) {
  std::vector<Buffer> buffers;
  const std::size_t size = lay_out(input, buffers);
  const auto owner = hwy::AllocateAligned<std::uint8_t>(size);
  const std::span memory = std::as_writable_bytes(std::span(owner.get(), size));
  std::ranges::fill(memory, poison);

  std::vector<Tensor> tensors;
  auto buffer = buffers.begin();
  for (const TensorCase& given : input.tensors) {
    Tensor& tensor =
        tensors.emplace_back(Tensor{&memory[buffer++->offset], given.bits.size(), given.dtype});
    for (std::size_t i = 0; i < tensor.count; ++i)
      scalar::store_bits(given.dtype, tensor.data, i, given.bits[i]);
    if (!given.master) continue;
    tensor.master = reinterpret_cast<float*>(&memory[buffer++->offset]);
    std::fill_n(tensor.master, tensor.count, *given.master);
  }

  ASAN_POISON_MEMORY_REGION(memory.data(), size);
  for ([[maybe_unused]] const Buffer& each : buffers)
    ASAN_UNPOISON_MEMORY_REGION(&memory[each.offset], each.bytes());
  KernelResult result{backend.run(input.pass, tensors, input.multiplier, memory), {}};
  ASAN_UNPOISON_MEMORY_REGION(memory.data(), size);

  for (const Buffer& each : buffers) {
    std::vector<std::uint32_t>& bits = result.buffers.emplace_back(each.count);
    for (std::size_t i = 0; i < each.count; ++i) {
      bits[i] = scalar::load_bits(each.dtype, &memory[each.offset], i);
      // Any NaN that a pass writes equals any other.
      const bool rewritten = input.pass != Pass::census;
      if (rewritten && std::isnan(scalar::widen(each.dtype, bits[i]))) bits[i] = UINT32_MAX;
    }
    std::ranges::fill(memory.subspan(each.offset, each.bytes()), poison);
  }
  result.surroundings_intact =
      memory[0] == poison && std::memcmp(memory.data(), &memory[1], size - 1) == 0;
  return result;
}

std::string difference(const Census& got, const Census& expected) {
  Census exact = got;
  exact.sum_squares = expected.sum_squares;
  if (exact == expected && std::abs(got.norm() - expected.norm()) <= 1e-5 * expected.norm())
    return "";
  return fmt::format("the census is ({}), not ({})", describe(got), describe(expected));
}

std::string difference_from_reference(const Backend& backend, const KernelCase& input) {
  const KernelResult expected = run_case(reference_backend(), input);
  const KernelResult got = run_case(backend, input);
  if (!got.surroundings_intact) return "memory outside the buffers was written";
  for (std::size_t b = 0; b < got.buffers.size(); ++b) {
    const auto [mine, theirs] = std::ranges::mismatch(got.buffers[b], expected.buffers[b]);
    if (mine == got.buffers[b].end()) continue;
    return fmt::format("buffer {} holds {:#x} at {}, not {:#x}", b, *mine,
                       mine - got.buffers[b].begin(), *theirs);
  }
  return difference(got.census, expected.census);
}

std::ostream& operator<<(std::ostream& out, const KernelCase& input) {
  out << fmt::format("KernelCase{{Pass{{{}}}, {:a}F, {{", static_cast<int>(input.pass),
                     input.multiplier);
  for (const TensorCase& tensor : input.tensors) {
    out << fmt::format("\n  {{DType{{{}}}, {{{:#x}}}, {}, {}, {}}},",
                       static_cast<int>(tensor.dtype), fmt::join(tensor.bits, ", "), tensor.skew,
                       tensor.master ? fmt::format("{:a}F", *tensor.master) : "{}",
                       tensor.master_skew);
  }
  return out << "}}";
}

}  // namespace scalekeeper::properties
