#include <algorithm>
#include <cmath>
#include <random>

#include "kernels/format.hpp"
#include "kernels/scalar.hpp"
#include "properties/kernels/kernel_case.hpp"

namespace scalekeeper::properties {
namespace {

std::uint32_t edge_value(Choose& choose, DType dtype) {
  std::uint32_t bits = 0;
  with_type(dtype, [&]<DType Type>() {
    using F = Format<Type>;
    bits = choose.among<std::uint32_t>({F::inf, F::inf + 1U, F::magnitude, F::inf - 1U, 1, 0});
    if (choose.one_in(2)) bits |= F::sign;
  });
  return bits;
}

// A fuzzer's bytes are few, so the bulk of the values comes from a seed that it chooses.
std::vector<std::uint32_t> values(Choose& choose, DType dtype, int count) {
  std::vector<std::uint32_t> bits(count);
  std::mt19937 random(choose.between(0, 255));
  const bool any_bits = choose.one_in(6);
  const int level = dtype == DType::fp16 ? choose.between(-26, 15) : choose.between(-150, 127);
  for (std::uint32_t& value : bits) {
    const auto word = static_cast<std::uint32_t>(random());
    const float ordinary =
        std::ldexp(static_cast<float>(static_cast<std::int32_t>(word)), level - 31);
    value = any_bits ? word >> (32 - (8 * size_of(dtype))) : scalar::narrow(dtype, ordinary);
  }
  for (int planted = count > 0 ? choose.among({0, 0, 1, 3}) : 0; planted > 0; --planted) {
    const int position = choose.between(0, count - 1);
    bits[position] = edge_value(choose, dtype);
  }
  return bits;
}

}  // namespace

KernelCase generate_kernel_case(Choose& choose, int longest) {
  KernelCase input;
  input.pass = choose.among({Pass::census, Pass::multiply, Pass::unscale, Pass::accumulate,
                             Pass::refresh, Pass::write_back});
  input.multiplier = std::ldexp(choose.among({1.0F, 1.0F, 0.3F, -1.0F, 0.0F}),
                                choose.among({0, -16, 1, 9, -126, 126}));
  for (int left = choose.between(0, 4); left > 0; --left) {
    TensorCase& tensor = input.tensors.emplace_back();
    tensor.dtype = choose.among({DType::fp16, DType::bf16, DType::fp32});
    const int edge = choose.among({0, 16, 64, 256, 1024, 4096, 8192, 32768});
    tensor.bits =
        values(choose, tensor.dtype, std::clamp(edge + choose.between(-9, 70), 0, longest));
    tensor.skew = choose.between(0, 15);
    if (reads_masters(input.pass) || choose.one_in(3)) {
      tensor.master = choose.among({0.0F, 1.5F, -3e38F, 1e-42F, INFINITY});
      tensor.master_skew = choose.between(0, 7);
    }
  }
  return input;
}

}  // namespace scalekeeper::properties
