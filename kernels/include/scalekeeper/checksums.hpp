#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "scalekeeper/tensor.hpp"

namespace scalekeeper::cpu {

using Checksum = std::array<std::uint64_t, 2>;

// Lets a refresh read only the weights, which is a third of the bytes, where nobody changed them.
//
// Give the same one to `Pass::write_back` and to the `Pass::refresh` after it. The refresh then
// leaves the masters of each block of weights unread if its checksum is as it was written. The
// chance that a changed block keeps its checksum is 2^-64. It takes 16 bytes for 4,096 values.
class Checksums {
 public:
  // Call this if a master was changed or replaced. The next refresh reads everything.
  void forget() { written_.clear(); }

  // For cpu::run: whether `pass` is to record checksums, or may trust them.
  bool begin(Pass pass, Tensors tensors);
  // For cpu::run: that of the block which starts at this value.
  Checksum& at(std::size_t tensor, std::size_t index);

 private:
  std::vector<Tensor> written_;
  std::vector<std::size_t> first_of_tensor_;
  std::vector<Checksum> sums_;
};

}  // namespace scalekeeper::cpu
