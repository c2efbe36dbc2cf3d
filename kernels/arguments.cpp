#include "kernels/arguments.hpp"

#include <fmt/core.h>

#include <cmath>
#include <cstdint>
#include <stdexcept>

namespace scalekeeper {
namespace {

bool misaligned(const void* data, std::size_t size) {
  return (reinterpret_cast<std::uintptr_t>(data) & (size - 1)) != 0;
}

const char* fault_of(Pass pass, const Tensor& tensor) {
  if (tensor.dtype > DType::fp32) return "has a dtype other than fp16, bf16 and fp32";
  if (tensor.count == 0) return nullptr;
  if (tensor.data == nullptr) return "has values but a null data pointer";
  if (misaligned(tensor.data, size_of(tensor.dtype)) || misaligned(tensor.master, sizeof(float))) {
    return "has a buffer that is not aligned to its element size";
  }
  if (tensor.master == tensor.data) return "is its own master; leave master null to write in place";
  if (reads_masters(pass) && tensor.master == nullptr) {
    return "has no master, but this pass needs an fp32 master for every tensor";
  }
  return nullptr;
}

}  // namespace

void require_valid(Pass pass, Tensors tensors) {
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (const char* fault = fault_of(pass, tensors[i])) {
      throw std::invalid_argument(fmt::format("tensor {} ({:?}) {}", i, tensors[i].name, fault));
    }
  }
}

void refuse_fp16(std::size_t position, std::string_view name) {
  throw Fp16InPlace(fmt::format(
      "tensor {} ({:?}) is fp16 and has no master, so its small values would underflow "
      "if it were unscaled in place; give it an fp32 master, or apply the multiplier in "
      "fp32 in the optimizer",
      position, name));
}

void require_no_fp16_in_place(Tensors tensors) {
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const Tensor& tensor = tensors[i];
    if (tensor.dtype == DType::fp16 && tensor.master == nullptr && tensor.count > 0)
      refuse_fp16(i, tensor.name);
  }
}

void require_finite(float multiplier) {
  if (!std::isfinite(multiplier)) {
    throw std::invalid_argument(fmt::format("multiplier is {}, but must be finite", multiplier));
  }
}

}  // namespace scalekeeper
