// The engine's view of a CUDA device.
#pragma once

#include <array>
#include <memory>
#include <type_traits>
#include <vector>

#include "scalekeeper/cuda/gpus.hpp"
#include "scalekeeper/cuda/kernels.hpp"
#include "scaler/engine/gpus.hpp"

namespace scalekeeper::cuda {

// One GPU, with the framework's streams and memory.
struct Card {
  int device;
  Framework framework;

  [[nodiscard]] Memory allocate(std::size_t bytes) const;
  [[nodiscard]] Memory allocate_pinned(std::size_t bytes) const;
};

void count_host_wait();

// Memory cannot be set up inside a capture. Throws UsageError.
void require_no_capture(cudaStream_t stream);

// Makes a card current while it lives, and knows the stream to use.
class Current {
 public:
  explicit Current(const Card& card);
  Current(const Current&) = delete;
  Current& operator=(const Current&) = delete;
  ~Current();

  cudaStream_t stream;

 private:
  int previous_ = 0;
  bool switched_ = false;
};

class CudaList final : public engine::DeviceList {
 public:
  explicit CudaList(Card card) : card_(std::move(card)) {}

  void bind(Tensors tensors, std::span<const std::string> names) override;
  void forget_names() override { named_ = false; }
  void run(Pass pass, float multiplier) override;
  Census census() override;

  [[nodiscard]] TensorList& list() { return *list_; }

 private:
  Card card_;
  std::unique_ptr<TensorList> list_;
  std::vector<std::unique_ptr<TensorList>> retired_;  // A graph may still use these.
  bool named_ = false;
  const Census* census_ = nullptr;
};

struct Resident;

class CudaLedger final : public engine::DeviceLedger {
 public:
  // The lists of a check. Either may be null.
  struct Lists {
    TensorList* counted = nullptr;
    TensorList* uncounted = nullptr;
  };

  CudaLedger(Card card, float* mirror);
  CudaLedger(const CudaLedger&) = delete;
  CudaLedger& operator=(const CudaLedger&) = delete;
  ~CudaLedger() override;

  [[nodiscard]] int device() const override { return card_.device; }
  [[nodiscard]] bool capturing() const override;

  void store(const Policy& policy, const engine::Ledger& ledger) override;
  void watch(Watched what, const float* on_device, double value) override;
  void check(const engine::Check& check, std::span<Gradients::Part* const> parts,
             const Ranks* ranks, float* outputs) override;
  void rescale(std::span<Gradients::Part* const> parts, Mark mark, bool all) override;
  void update(std::uint32_t notes) override;
  void poll(const engine::Receiver& receiver) override;
  void flush(const engine::Receiver& receiver) override;

  // Measures, gathers, decides and multiplies. Returns where on the device the decision will be.
  const Decision* run_check(const engine::Check& check, Lists lists, const Ranks* ranks,
                            const float* loss, float* outputs, bool then_update);
  [[nodiscard]] const float* scale() const;

 private:
  // A dispatch on its way to the host's pinned memory.
  struct Copy {
    std::unique_ptr<std::remove_pointer_t<cudaEvent_t>, Deleter<cudaEventDestroy>> arrived;
    bool sent = false;
  };

  [[nodiscard]] Resident* resident() const { return static_cast<Resident*>(resident_.get()); }
  [[nodiscard]] engine::Dispatch* destination(std::size_t slot) const;
  void receive(std::size_t slot, const engine::Receiver& receiver);

  Card card_;
  float* mirror_;
  Memory resident_;
  Memory pinned_;
  std::array<Copy, Engine::lag + 1> copies_{};
  std::uint64_t polls_ = 0;
};

}  // namespace scalekeeper::cuda
