// The meaning of every pass, one value at a time. Written to be obviously right, not fast.
#include <algorithm>
#include <cmath>

#include "kernels/arguments.hpp"
#include "kernels/scalar.hpp"
#include "scalekeeper/kernels.hpp"

namespace scalekeeper::reference {
namespace {

void count(Census& census, float value, float result, const Place& place) {
  if (std::isnan(value)) {
    ++census.nan;
  } else if (std::isinf(value)) {
    ++(value > 0 ? census.positive_inf : census.negative_inf);
  } else {
    if (!std::isfinite(result)) ++census.overflowing;
    census.max_abs = std::max(census.max_abs, std::abs(value));
    census.sum_squares += static_cast<double>(value) * value;
  }
  if (census.offenders() > 0 && !census.first.known()) census.first = place;
}

}  // namespace

Census run(Pass pass, Tensors tensors, float multiplier) {
  require_valid(pass, tensors);
  require_finite(multiplier);
  Census census;
  for (std::uint32_t t = 0; t < tensors.size(); ++t) {
    const Tensor& tensor = tensors[t];
    const bool to_master = tensor.master != nullptr && pass != Pass::write_back;
    const DType result_type = to_master ? DType::fp32 : tensor.dtype;
    void* destination = to_master ? tensor.master : tensor.data;
    for (std::size_t i = 0; i < tensor.count; ++i) {
      const float value = scalar::load(tensor.dtype, tensor.data, i);
      float result = value * multiplier;
      if (pass == Pass::accumulate) result += scalar::load(DType::fp32, destination, i);
      if (pass == Pass::refresh) {
        const float master = scalar::load(DType::fp32, destination, i);
        const float rounded = scalar::widen(tensor.dtype, scalar::narrow(tensor.dtype, master));
        result = rounded == value ? master : value;
      }
      if (pass == Pass::write_back) result = scalar::load(DType::fp32, tensor.master, i);
      const std::uint32_t bits = scalar::narrow(result_type, result);
      if (pass != Pass::census) scalar::store_bits(result_type, destination, i, bits);
      if (takes_census(pass)) count(census, value, scalar::widen(result_type, bits), {0, t, i});
    }
  }
  return census;
}

}  // namespace scalekeeper::reference
