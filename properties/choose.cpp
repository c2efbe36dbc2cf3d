#include "scalekeeper/properties/choose.hpp"

#include <random>

namespace scalekeeper::properties {

Choose Choose::from_seed(std::uint64_t seed) {
  return Choose([random = std::mt19937_64(seed)](std::uint32_t n) mutable {
    return static_cast<std::uint32_t>(random() % n);
  });
}

Choose Choose::from_bytes(std::span<const std::uint8_t> bytes) {
  return Choose([bytes](std::uint32_t n) mutable {
    std::uint32_t value = 0;
    for (std::uint32_t rest = n - 1; rest > 0 && !bytes.empty(); rest >>= 8) {
      value = (value << 8) | bytes.front();
      bytes = bytes.subspan(1);
    }
    return value % n;
  });
}

}  // namespace scalekeeper::properties
