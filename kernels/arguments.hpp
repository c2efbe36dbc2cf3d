// The argument checks that every back end shares. Each throws std::invalid_argument.
#pragma once

#include "scalekeeper/tensor.hpp"

namespace scalekeeper {

void require_valid(Pass pass, Tensors tensors);
void require_finite(float multiplier);

}  // namespace scalekeeper
