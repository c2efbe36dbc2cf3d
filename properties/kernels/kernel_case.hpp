// Holds a back end to the reference on one input. Tests, properties and fuzzers all use this.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <ostream>
#include <span>
#include <string>
#include <vector>

#include "scalekeeper/census.hpp"
#include "scalekeeper/properties/choose.hpp"
#include "scalekeeper/tensor.hpp"

namespace scalekeeper::properties {

struct TensorCase {
  DType dtype = DType::fp32;
  std::vector<std::uint32_t> bits{};
  std::size_t skew = 0;           // Elements past a 64-byte boundary.
  std::optional<float> master{};  // What each value of the master holds at first.
  std::size_t master_skew = 0;
};

struct KernelCase {
  Pass pass = Pass::census;
  float multiplier = 1;
  std::vector<TensorCase> tensors{};
};

std::ostream& operator<<(std::ostream& out, const KernelCase& input);

// Every buffer of `tensors` lies within `memory`, which is aligned to 64 bytes.
struct Backend {
  std::string name;
  std::function<Census(Pass, Tensors tensors, float multiplier, std::span<std::byte> memory)> run;
  std::string unavailable{};  // Why it cannot run here, if it cannot.
};

Backend reference_backend();
// One for each Highway target that this CPU has, best first.
std::vector<Backend> cpu_backends();
// In whichever CUDA library is linked: the real one or the emulated one.
Backend cuda_backend();

// Each buffer has NaN all around it, which AddressSanitizer also guards where it is linked.
struct KernelResult {
  Census census;
  std::vector<std::vector<std::uint32_t>> buffers;  // Each tensor's data, then its master if any.
  bool surroundings_intact = true;
};

KernelResult run_case(const Backend& backend, const KernelCase& input);

// Each of these is empty if the two agree, and otherwise says how they differ.
std::string difference(const Census& got, const Census& expected);
std::string difference_from_reference(const Backend& backend, const KernelCase& input);

// Mostly ordinary values, with edge values and lengths among them. `longest` bounds each tensor.
KernelCase generate_kernel_case(Choose& choose, int longest);

}  // namespace scalekeeper::properties
