#pragma once

#include "scalekeeper/scaler.hpp"
#include "scaler/checkpoint.hpp"

namespace scalekeeper {

struct Scaler::Parts : Snapshot {
  Setup setup;
};

}  // namespace scalekeeper
