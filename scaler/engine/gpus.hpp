// What the engine needs of GPUs. scaler/cuda/ provides it, so that the engine links without CUDA.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "scaler/engine/ledger.hpp"

namespace scalekeeper::engine {

// Tensors on one GPU. Only census() waits.
class DeviceList {
 public:
  virtual ~DeviceList() = default;

  // `names`, by position, are read the first time, and after forget_names().
  virtual void bind(Tensors tensors, std::span<const std::string> names) = 0;
  virtual void forget_names() = 0;
  virtual void run(Pass pass, float multiplier) = 0;
  virtual Census census() = 0;  // Of the latest pass.
};

// The latest entries. A failure is never overwritten, as nothing is recorded after it.
struct Ring {
  // One step of the most optimizers allowed, or 32 steps of one.
  static constexpr std::uint32_t capacity = max_optimizers + 1;

  std::uint64_t written = 0;
  Entry entries[capacity];  // NOLINT(*-c-arrays): std::array is host code
};

// What a GPU sends to the host.
struct Dispatch {
  Ledger ledger;
  Ring ring;
};

using Receiver = std::function<void(const Dispatch&)>;

// The ledger in a GPU's memory. Calls are enqueued, and only those with a `Receiver` may wait.
class DeviceLedger {
 public:
  virtual ~DeviceLedger() = default;

  [[nodiscard]] virtual int device() const = 0;
  [[nodiscard]] virtual bool capturing() const = 0;

  virtual void store(const Policy& policy, const Ledger& ledger) = 0;
  // The value is at `on_device`, unless that is null.
  virtual void watch(Watched what, const float* on_device, double value) = 0;
  virtual void check(const Check& check, std::span<Gradients::Part* const> parts,
                     const Ranks* ranks, float* outputs) = 0;
  virtual void rescale(std::span<Gradients::Part* const> parts, Mark mark, bool all) = 0;
  virtual void update(std::uint32_t notes) = 0;

  // Sends a dispatch, and receives the one from `Engine::lag` polls ago.
  virtual void poll(const Receiver& receiver) = 0;
  // Receives all that were sent.
  virtual void flush(const Receiver& receiver) = 0;
};

class Gpus {
 public:
  virtual ~Gpus() = default;

  virtual std::unique_ptr<DeviceList> make_list(int device) = 0;
  virtual std::unique_ptr<DeviceLedger> make_ledger(int device, float* scale) = 0;
};

}  // namespace scalekeeper::engine
