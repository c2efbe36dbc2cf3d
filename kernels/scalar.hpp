// Conversions of single values on the host.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "scalekeeper/tensor.hpp"

namespace scalekeeper::scalar {

inline float widen(DType dtype, std::uint32_t bits) {
  if (dtype == DType::fp16) return std::bit_cast<_Float16>(static_cast<std::uint16_t>(bits));
  return std::bit_cast<float>(dtype == DType::bf16 ? bits << 16 : bits);
}

// Rounds to nearest, ties to even.
inline std::uint32_t narrow(DType dtype, float value) {
  if (dtype == DType::fp16) return std::bit_cast<std::uint16_t>(static_cast<_Float16>(value));
  const auto bits = std::bit_cast<std::uint32_t>(value);
  if (dtype == DType::fp32) return bits;
  if (std::isnan(value)) return 0x7fc0;
  return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

inline std::uint32_t load_bits(DType dtype, const void* data, std::size_t index) {
  const auto read = [&](auto bits) -> std::uint32_t {
    std::memcpy(&bits, static_cast<const char*>(data) + (index * sizeof bits), sizeof bits);
    return bits;
  };
  return dtype == DType::fp32 ? read(std::uint32_t{}) : read(std::uint16_t{});
}

inline void store_bits(DType dtype, void* data, std::size_t index, std::uint32_t bits) {
  const auto half = static_cast<std::uint16_t>(bits);
  std::memcpy(static_cast<char*>(data) + (index * size_of(dtype)),
              dtype == DType::fp32 ? static_cast<const void*>(&bits) : &half, size_of(dtype));
}

inline float load(DType dtype, const void* data, std::size_t index) {
  return widen(dtype, load_bits(dtype, data, index));
}

inline void store(DType dtype, void* data, std::size_t index, float value) {
  store_bits(dtype, data, index, narrow(dtype, value));
}

}  // namespace scalekeeper::scalar
