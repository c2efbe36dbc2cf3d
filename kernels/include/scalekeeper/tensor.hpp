#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "scalekeeper/host_device.hpp"

namespace scalekeeper {

enum class DType : std::uint8_t { fp16, bf16, fp32 };

[[nodiscard]] SCALEKEEPER_HD constexpr std::size_t size_of(DType dtype) {
  return dtype == DType::fp32 ? 4 : 2;
}

// A view of contiguous gradients: any count, any element-aligned address. It owns nothing.
// The buffers of one list must not overlap.
struct Tensor {
  void* data = nullptr;
  std::size_t count = 0;
  DType dtype = DType::fp32;
  std::string_view name{};  // For reports.
  float* master = nullptr;  // The destination of results, `count` long. Null: `data` itself.
};

using Tensors = std::span<const Tensor>;

// What one pass over a list of tensors does with each value x, given a finite multiplier m.
//
// The product is computed in fp32, then rounded to nearest even in the destination's type.
// Subnormals are kept and NaN stays NaN. A sum is rounded apart from its product.
enum class Pass : std::uint8_t {
  census,      // Takes the census as `unscale` would, and writes nothing.
  multiply,    // destination = x * m. Takes no census.
  unscale,     // destination = x * m, and takes the census.
  accumulate,  // master += x * m, and takes the census. Every tensor needs a master.
  // For weights that may have been changed since their masters were: master = x, unless it
  // already rounds to x. Takes no census, and every tensor needs a master.
  refresh,
  // For weights whose masters were stepped: x = master, rounded. Takes no census, and every tensor
  // needs a master.
  write_back,
};

[[nodiscard]] SCALEKEEPER_HD constexpr bool takes_census(Pass pass) {
  return pass == Pass::census || pass == Pass::unscale || pass == Pass::accumulate;
}

[[nodiscard]] SCALEKEEPER_HD constexpr bool reads_masters(Pass pass) {
  return pass == Pass::accumulate || pass == Pass::refresh || pass == Pass::write_back;
}

}  // namespace scalekeeper
