// The ledger on the device, and the one-thread kernels that move it on.
// NOLINTBEGIN(*-c-arrays): std::array is host code
#pragma once

#include <cuda_runtime.h>

#include "scalekeeper/cuda/kernels.hpp"
#include "scaler/engine/gpus.hpp"
#include "scaler/machine/walker.hpp"

namespace scalekeeper::cuda {

struct Resident : engine::Dispatch {
  Policy policy;
  float scale;
  float inverse_scale;
  float* mirror;     // Of the scale, or null.
  float multiplier;  // For the pass that is enqueued next.
  Decision decisions[max_optimizers];

  __device__ void publish_scale() {
    scale = ledger.scale();
    inverse_scale = 1 / scale;
    if (mirror != nullptr) *mirror = scale;
  }

  __device__ void record(const engine::Entry& entry) {
    if (entry.record.kind != Record::Kind::nothing || entry.trouble != engine::Trouble::none)
      ring.entries[ring.written++ % engine::Ring::capacity] = entry;
  }

  __device__ void update() {
    record({ledger.core.update<machine::Walker>(policy)});
    publish_scale();
  }
};

// Where a check's inputs and outputs are, on the device.
struct Places {
  const Census* counted = nullptr;  // Either census may be null.
  const Census* uncounted = nullptr;
  Names names{};
  const float* loss = nullptr;  // Null: the losses that were watched.
  float* outputs = nullptr;     // As in `Request`, or null.
  Share* mine = nullptr;        // Null on one rank.
  const Share* all = nullptr;
  std::uint32_t ranks = 1;
  bool then_update = false;  // Saves a launch.
};

__device__ inline Share share_of(Resident& resident, const engine::Check& check,
                                 const Places& places) {
  Census census = places.counted != nullptr ? *places.counted : Census{};
  if (places.uncounted != nullptr) census = merge(census, engine::without_norm(*places.uncounted));
  if (places.loss != nullptr) resident.ledger.watch(Watched::loss, *places.loss);
  TensorName offender;
  if (const std::uint32_t t = census.first.tensor; t < places.names.count) {
    const std::uint32_t* starts = places.names.starts;
    offender = TensorName(places.names.text + starts[t], starts[t + 1] - starts[t]);
  }
  return resident.ledger.share(check, census, offender);
}

static __global__ void share_kernel(Resident* resident, engine::Check check, Places places) {
  *places.mine = share_of(*resident, check, places);
}

static __global__ void decide_kernel(Resident* resident, engine::Check check, Places places) {
  Share alone;
  if (places.all == nullptr) alone = share_of(*resident, check, places);
  const engine::Outcome outcome = resident->ledger.decide<machine::Walker>(
      resident->policy, check, places.all != nullptr ? places.all : &alone, places.ranks);
  const Decision& decision = resident->decisions[check.optimizer] = outcome.entry.record.decision;
  resident->multiplier = outcome.multiplier;
  if (places.outputs != nullptr) {
    places.outputs[0] = decision.apply() ? 0 : 1;
    places.outputs[1] = outcome.grad_scale;
    places.outputs[2] = static_cast<float>(decision.grad_norm);
  }
  resident->record(outcome.entry);
  if (places.then_update) resident->update();
}

static __global__ void update_kernel(Resident* resident, std::uint32_t notes) {
  resident->ledger.note(notes);
  resident->update();
}

static __global__ void watch_kernel(Resident* resident, Watched what, const float* on_device,
                                    double value) {
  resident->ledger.watch(what, on_device != nullptr ? *on_device : value);
}

static __global__ void catch_up_kernel(Resident* resident, Mark mark, bool all) {
  resident->multiplier = resident->ledger.catch_up(mark, all);
}

// As an argument, the ledger needs no buffer on the host to outlive the call.
static __global__ void store_kernel(Resident* resident, Policy policy, engine::Ledger ledger,
                                    float* mirror) {
  resident->policy = policy;
  resident->ledger = ledger;
  resident->mirror = mirror;
  resident->publish_scale();
}

}  // namespace scalekeeper::cuda
// NOLINTEND(*-c-arrays)
