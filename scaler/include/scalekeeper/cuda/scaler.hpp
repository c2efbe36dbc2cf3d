// The loss scaler on the GPU. Census, decision and unscale are all kernels on the caller's stream.
//
//   scalekeeper::cuda::TensorList gradients(tensors, stream);
//   scalekeeper::cuda::Scaler scaler({.max_norm = 1.0}, stream);
//   for (const Batch& batch : data) {
//     forward_backward(batch, loss, scaler.scale(), stream);  // Both are device pointers.
//     const Decision* decision = scaler.step(loss, gradients, stream);  // Throws TrainingFailed.
//     optimizer<<<grid, block, 0, stream>>>(decision);  // Returns at once unless
//     decision->apply().
//   }
//   scaler.synchronize(stream);
//
// A failure latches on the device at once, so nothing more is applied. The host learns of it, and
// of every report, exactly `lag` steps later, on every rank alike.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "scalekeeper/config.hpp"
#include "scalekeeper/cuda/kernels.hpp"
#include "scalekeeper/decision.hpp"
#include "scalekeeper/kernels.hpp"
#include "scalekeeper/ranks.hpp"
#include "scalekeeper/report.hpp"

namespace scalekeeper::cuda {

// Use it on one stream at a time, and on the device that was current when it was built.
// Pointers that it takes or returns are to device memory. Those it returns stay valid.
class Scaler {
 public:
  static constexpr std::uint32_t lag = 4;

  Scaler(const Config& config, cudaStream_t stream, ReportSink sink = log_to_stderr());
  Scaler(Scaler&& other) noexcept;
  Scaler& operator=(Scaler&& other) noexcept;
  Scaler(const Scaler&) = delete;
  Scaler& operator=(const Scaler&) = delete;
  ~Scaler();

  // Gathers `bytes` from every rank into `all`, in the order of the ranks, on `stream`.
  using AllGather =
      std::function<void(const void* mine, void* all, std::size_t bytes, cudaStream_t stream)>;

  // Makes this one of `count` ranks that take the same decisions. Each check then makes one small
  // all-gather, and still does not wait. Call it before the first step.
  void join(std::uint32_t rank, std::uint32_t count, Layout layout, AllGather all_gather);

  [[nodiscard]] const float* scale() const;

  // These only enqueue kernels. They allocate nothing, and may be captured in a graph.

  // A whole step with one optimizer, after which the gradients are unscaled and clipped if the
  // decision is to apply them. `loss` is unscaled, and may be null. Throws Fp16InPlace.
  const Decision* step(const float* loss, TensorList& gradients, cudaStream_t stream);
  // The same for one of several optimizers. Call update() after the last.
  const Decision* unscale(std::uint32_t optimizer, const float* loss, TensorList& gradients,
                          cudaStream_t stream);
  // Reads the gradients and writes none, for an optimizer that applies `Decision::multiplier`.
  const Decision* check(std::uint32_t optimizer, const float* loss, TensorList& gradients,
                        cudaStream_t stream);
  // Outside a capture, step() and update() end with poll().
  void update(cudaStream_t stream);

  // Delivers the reports up to `lag` polls ago, and throws TrainingFailed if they hold a failure.
  // It waits only while the device is more than `lag` steps behind. Call it after each launch of
  // a graph that holds a step.
  void poll(cudaStream_t stream);

  // These wait for the device, and deliver every report.

  // Call it at the end of a run. Throws TrainingFailed.
  void synchronize(cudaStream_t stream);
  void set_scale(double scale, cudaStream_t stream);
  void reset(cudaStream_t stream);
  // The same format as the host's scaler, which can restore it.
  [[nodiscard]] std::string checkpoint(cudaStream_t stream);
  void restore(std::string_view checkpoint, cudaStream_t stream);

  // As of the last report that was delivered.
  [[nodiscard]] State state() const;
  [[nodiscard]] bool warns(Warning warning) const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace scalekeeper::cuda
