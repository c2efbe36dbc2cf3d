// Describes a list of tensors to the device, and launches the passes over it.
#include <algorithm>
#include <stdexcept>

#include "kernels/arguments.hpp"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/pass.cuh"
#include "scalekeeper/cuda/kernels.hpp"

namespace scalekeeper::cuda {
namespace {

// Segments travel as kernel arguments, of which every card takes 4 KB. Unlike a copy from host
// memory, that never waits and leaves the host no buffer to keep alive.
constexpr unsigned batch_capacity = 96;

struct Batch {
  Segment segments[batch_capacity];  // NOLINT(*-c-arrays): std::array is host code
};

__global__ void upload_kernel(Batch batch, unsigned count, Segment* to) {
  if (threadIdx.x < count) to[threadIdx.x] = batch.segments[threadIdx.x];
}

bool same_memory(const Tensor& a, const Tensor& b) {
  return a.data == b.data && a.count == b.count && a.dtype == b.dtype && a.master == b.master;
}

}  // namespace

TensorList::TensorList(Tensors tensors, cudaStream_t stream, const Allocator& allocator)
    : tensors_(tensors.size()),
      segments_(allocator(tensors.size() * sizeof(Segment))),
      scratch_(allocator(sizeof(Scratch))) {
  for (const Tensor& tensor : tensors) names_.emplace_back(tensor.name);
  require(cudaMemsetAsync(scratch_.get(), 0, sizeof(unsigned), stream), "clearing a counter");
  upload(tensors, stream);
  upload_names(stream, allocator);
}

void TensorList::upload_names(cudaStream_t stream, const Allocator& allocator) {
  std::vector<std::uint32_t> starts{0};
  std::string text;
  for (const std::string& name : names_) starts.push_back((text += name).size());
  if (text.empty()) return;
  const std::size_t head = starts.size() * sizeof(std::uint32_t);
  text.insert(0, reinterpret_cast<const char*>(starts.data()), head);
  name_table_ = allocator(text.size());
  auto* table = static_cast<char*>(name_table_.get());
  require(cudaMemcpyAsync(table, text.data(), text.size(), cudaMemcpyDefault, stream),
          "copying the names");
  require(cudaStreamSynchronize(stream), "waiting for the names");
  device_names_ = {table + head, reinterpret_cast<const std::uint32_t*>(table),
                   static_cast<std::uint32_t>(names_.size())};
}

void TensorList::rebind(Tensors tensors, cudaStream_t stream) {
  if (tensors.size() != tensors_.size()) {
    throw std::invalid_argument(
        "rebind() was given another number of tensors than the list was built for; give a missing "
        "one a count of 0, or build a new TensorList");
  }
  // After a replay, the device may hold the graph's addresses and not the latest.
  rebound_in_a_graph_ = rebound_in_a_graph_ || is_capturing(stream);
  if (rebound_in_a_graph_ || !std::ranges::equal(tensors, tensors_, same_memory)) {
    upload(tensors, stream);
  }
}

void TensorList::upload(Tensors tensors, cudaStream_t stream) {
  require_valid(Pass::census, tensors);
  segment_count_ = 0;
  chunk_count_ = 0;
  Batch batch{};
  unsigned held = 0;
  const auto flush = [&] {
    launch(upload_kernel, 1, batch_capacity, stream, batch, held,
           static_cast<Segment*>(segments_.get()) + segment_count_);
    segment_count_ += held;
    held = 0;
  };
  for (std::uint32_t t = 0; t < tensors.size(); ++t) {
    const Tensor& tensor = tensors_[t] = tensors[t];
    tensors_[t].name = names_[t];
    if (tensor.count == 0) continue;
    batch.segments[held++] = {tensor.data, tensor.master, tensor.count, chunk_count_,
                              t,           tensor.dtype};
    chunk_count_ += chunks_in(tensor.count);
    if (held == batch_capacity) flush();
  }
  if (held > 0) flush();
}

const Census* TensorList::run(Pass pass, Multiplier multiplier, cudaStream_t stream) {
  if (reads_masters(pass)) require_valid(pass, tensors_);
  require_finite(multiplier.value);
  const unsigned blocks = blocks_for(chunk_count_);
  auto* scratch = static_cast<Scratch*>(scratch_.get());
  launch(kernel_for(pass), blocks, block_threads, stream,
         static_cast<const Segment*>(segments_.get()), segment_count_, chunk_count_, multiplier,
         scratch);
  return &scratch->total;
}

}  // namespace scalekeeper::cuda
