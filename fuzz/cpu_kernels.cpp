// Every Highway target equals the reference.
#include "fuzz/target.hpp"
#include "properties/kernels/kernel_case.hpp"

void scalekeeper::fuzz::test_one(Bytes input) {
  static const std::vector<properties::Backend> backends = properties::cpu_backends();
  properties::Choose choose = properties::Choose::from_bytes(input);
  const properties::Backend& backend = backends[choose.between(0, 255) % backends.size()];
  const std::string difference =
      difference_from_reference(backend, generate_kernel_case(choose, 9000));
  require(difference.empty(), backend.name + ": " + difference);
}
