// Describes a list of tensors to the device, and launches the passes over it.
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

std::shared_ptr<const std::vector<std::string>> names_of(Tensors tensors) {
  auto names = std::make_shared<std::vector<std::string>>();
  for (const Tensor& tensor : tensors) names->emplace_back(tensor.name);
  return names;
}

}  // namespace

TensorList::TensorList(Tensors tensors, cudaStream_t stream)
    : names_(names_of(tensors)),
      tensors_(tensors.begin(), tensors.end()),
      segments_(allocate<Segment>(tensors.size())),
      scratch_(allocate<Scratch>()) {
  require(cudaMemsetAsync(scratch_.get(), 0, sizeof(unsigned), stream), "clearing a counter");
  rebind(tensors, stream);
}

void TensorList::rebind(Tensors tensors, cudaStream_t stream) {
  require_valid(Pass::census, tensors);
  if (tensors.size() != tensors_.size()) {
    throw std::invalid_argument(
        "rebind() was given another number of tensors than the list was built for; give a missing "
        "one a count of 0, or build a new TensorList");
  }
  segment_count_ = 0;
  chunk_count_ = 0;
  Batch batch{};
  unsigned held = 0;
  const auto flush = [&] {
    launch(upload_kernel, 1, batch_capacity, stream, batch, held, segments_.get() + segment_count_);
    segment_count_ += held;
    held = 0;
  };
  for (std::uint32_t t = 0; t < tensors.size(); ++t) {
    const Tensor& tensor = tensors_[t] = tensors[t];
    tensors_[t].name = (*names_)[t];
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
  launch(kernel_for(pass), blocks, block_threads, stream, segments_.get(), segment_count_,
         chunk_count_, multiplier, scratch_.get());
  return &scratch_->total;
}

}  // namespace scalekeeper::cuda
