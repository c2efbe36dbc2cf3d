#pragma once

#include <stdexcept>

#include "scalekeeper/census.hpp"
#include "scalekeeper/checksums.hpp"
#include "scalekeeper/tensor.hpp"

// Passes over tensors in host memory. `Pass` states what each one computes.
// All throw std::invalid_argument, before writing anything, for a null or misaligned buffer, a
// missing master or a multiplier that is not finite.

namespace scalekeeper {

// Unscaled in fp16, small gradients would underflow, which undoes the point of scaling.
class Fp16InPlace : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

// Throws Fp16InPlace for an fp16 tensor without a master.
void require_no_fp16_in_place(Tensors tensors);

}  // namespace scalekeeper

namespace scalekeeper::reference {

// One value at a time, in order. The other back ends are held to this one.
Census run(Pass pass, Tensors tensors, float multiplier);

}  // namespace scalekeeper::reference

namespace scalekeeper::cpu {

// The best SIMD that this CPU has, on as many threads as OpenMP allows. Reads memory once, and
// allocates nothing once its threads have started. If no tensor has more than 32,768 values it
// opens no OpenMP region, so it is safe in a forked child and does not wait for a busy core.
// Everything but the norm equals the reference. The norm is within 1e-5 of it, and has the same
// bits on every run and thread count.
Census run(Pass pass, Tensors tensors, float multiplier, Checksums* checksums = nullptr);

[[nodiscard]] inline Census census(Tensors tensors, float multiplier = 1) {
  return run(Pass::census, tensors, multiplier);
}

// These two throw Fp16InPlace. run() writes any type in place.
inline void multiply(Tensors tensors, float multiplier) {
  require_no_fp16_in_place(tensors);
  run(Pass::multiply, tensors, multiplier);
}

[[nodiscard]] inline Census unscale(Tensors tensors, float multiplier) {
  require_no_fp16_in_place(tensors);
  return run(Pass::unscale, tensors, multiplier);
}

[[nodiscard]] inline Census accumulate(Tensors tensors, float multiplier) {
  return run(Pass::accumulate, tensors, multiplier);
}

}  // namespace scalekeeper::cpu
