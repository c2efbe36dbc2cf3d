// Stores a scaler's state as versioned, checksummed JSON. checkpoint_fields.hpp lists the fields.
#pragma once

#include <string>
#include <string_view>

#include "scaler/core.hpp"
#include "scaler/reports/journal.hpp"

namespace scalekeeper {

struct Snapshot {
  Core core;
  Journal journal;
};

std::string save(const Snapshot& snapshot);

// Throws CheckpointError. The result is fitted to `setup`, with a notice if that moves the scale.
Snapshot load(std::string_view checkpoint, const Setup& setup);

// Fits a core to a policy other than the one that it ran under.
void adapt(Core& core, const Setup& setup);

}  // namespace scalekeeper
