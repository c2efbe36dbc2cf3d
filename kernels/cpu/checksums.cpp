#include "scalekeeper/checksums.hpp"

#include <algorithm>
#include <functional>
#include <random>

#include "kernels/cpu/slice.hpp"

namespace scalekeeper::cpu {
namespace {

bool same_buffers(const Tensor& a, const Tensor& b) {
  return a.data == b.data && a.master == b.master && a.count == b.count && a.dtype == b.dtype;
}

}  // namespace

const ChecksumKeys& checksum_keys() {
  static const ChecksumKeys keys = [] {
    std::mt19937 random;  // NOLINT(cert-msc32-c,cert-msc51-cpp): runs must repeat
    ChecksumKeys drawn;
    std::ranges::generate(drawn, std::ref(random));
    return drawn;
  }();
  return keys;
}

bool Checksums::begin(Pass pass, Tensors tensors) {
  // Blocks are cut in the same places only in the same list.
  const bool hold = pass == Pass::refresh && std::ranges::equal(written_, tensors, same_buffers);
  forget();  // The masters are about to be stepped.
  if (pass != Pass::write_back) return hold;
  first_of_tensor_.clear();
  std::size_t count = 0;
  for (const Tensor& tensor : tensors) {
    first_of_tensor_.push_back(count);
    count += (tensor.count + block_values - 1) / block_values;
  }
  sums_.resize(count);
  written_.assign(tensors.begin(), tensors.end());
  return true;
}

Checksum& Checksums::at(std::size_t tensor, std::size_t index) {
  return sums_[first_of_tensor_[tensor] + (index / block_values)];
}

}  // namespace scalekeeper::cpu
