// Passes over tensors in device memory. `Pass` states what each one computes.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "scalekeeper/census.hpp"
#include "scalekeeper/cuda/runtime.hpp"
#include "scalekeeper/tensor.hpp"

namespace scalekeeper::cuda {

// A multiplier given by value, or read from device memory when the kernel runs.
struct Multiplier {
  Multiplier(float given) : value(given) {}               // NOLINT(*-explicit-*)
  Multiplier(const float* device) : on_device(device) {}  // NOLINT(*-explicit-*)

  float value = 0;
  const float* on_device = nullptr;
};

// The names of a list's tensors, in device memory. Name t lies from `starts[t]` to `starts[t + 1]`.
struct Names {
  const char* text = nullptr;
  const std::uint32_t* starts = nullptr;
  std::uint32_t count = 0;
};

struct Segment;
struct Scratch;

// A list of device tensors, described on the device so that one launch covers them all.
// Build it once: this allocates 44 bytes and the name for each tensor, and 128 KiB besides. Use it
// on one stream at a time, since its passes share that memory.
class TensorList {
 public:
  TensorList(Tensors tensors, cudaStream_t stream, const Allocator& allocator = allocate_bytes);

  TensorList(const TensorList&) = delete;
  TensorList(TensorList&&) = default;
  TensorList& operator=(const TensorList&) = delete;
  TensorList& operator=(TensorList&&) = default;
  ~TensorList() = default;

  // Follows the same tensors to new addresses. Ordered on `stream`; neither allocates nor waits.
  // A graph that was captured earlier stays valid only if their counts are the same too.
  void rebind(Tensors tensors, cudaStream_t stream);

  // Runs `pass` in one launch, ordered on `stream`; neither allocates nor waits, and may be
  // captured in a graph. Everything but the norm equals the reference. The norm is within 1e-5 of
  // it, and has the same bits on every run. Each value is read once, 16 bytes at a time.
  //
  // Returns where on the device the census will be, until the next pass that takes one.
  const Census* run(Pass pass, Multiplier multiplier, cudaStream_t stream);

  [[nodiscard]] Tensors tensors() const { return tensors_; }
  [[nodiscard]] Names names() const { return device_names_; }
  // A replay then writes to this list's memory, so the list must outlive the graph.
  [[nodiscard]] bool rebound_in_a_graph() const { return rebound_in_a_graph_; }

 private:
  void upload(Tensors tensors, cudaStream_t stream);
  void upload_names(cudaStream_t stream, const Allocator& allocator);

  std::vector<std::string> names_;
  std::vector<Tensor> tensors_;
  std::uint32_t segment_count_ = 0;
  std::uint64_t chunk_count_ = 0;
  bool rebound_in_a_graph_ = false;
  Memory segments_;
  Memory scratch_;
  Memory name_table_;
  Names device_names_;
};

}  // namespace scalekeeper::cuda
