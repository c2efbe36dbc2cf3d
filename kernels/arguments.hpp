// The argument checks that every back end shares. Each throws std::invalid_argument.
#pragma once

#include "scalekeeper/kernels.hpp"

namespace scalekeeper {

void require_valid(Pass pass, Tensors tensors);
void require_finite(float multiplier);
// For the tensor at this position, whose unscaled values would have to be written in fp16.
[[noreturn]] void refuse_fp16(std::size_t position, std::string_view name);

}  // namespace scalekeeper
