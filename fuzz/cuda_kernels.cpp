// The CUDA source, emulated, equals the reference.
#include "fuzz/target.hpp"
#include "properties/kernels/kernel_case.hpp"

void scalekeeper::fuzz::test_one(Bytes input) {
  properties::Choose choose = properties::Choose::from_bytes(input);
  const std::string difference =
      difference_from_reference(properties::cuda_backend(), generate_kernel_case(choose, 9000));
  require(difference.empty(), difference);
}
