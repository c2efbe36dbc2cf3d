// Devices, memory and lists of tensors, for the engine.
#include "scalekeeper/cuda/gpus.hpp"

#include <atomic>
#include <utility>

#include "kernels/cuda/launch.cuh"
#include "scaler/cuda/device_ledger.hpp"

namespace scalekeeper::cuda {
namespace {

class CudaGpus final : public engine::Gpus {
 public:
  explicit CudaGpus(Framework framework) : framework_(std::move(framework)) {}

  std::unique_ptr<engine::DeviceList> make_list(int device) override {
    return std::make_unique<CudaList>(Card{device, framework_});
  }

  std::unique_ptr<engine::DeviceLedger> make_ledger(int device, float* scale) override {
    return std::make_unique<CudaLedger>(Card{device, framework_}, scale);
  }

 private:
  Framework framework_;
};

std::atomic<std::uint64_t> waits;

__global__ void probe_kernel(int /*nothing*/) {}

}  // namespace

std::shared_ptr<engine::Gpus> gpus(Framework framework) {
  return std::make_shared<CudaGpus>(std::move(framework));
}

std::uint64_t host_waits() { return waits; }
void count_host_wait() { ++waits; }

std::string probe(int device) {
  try {
    const Current current({device, {[](int /*device*/) { return cudaStream_t{}; }}});
    // This loads the code, or compiles it from PTX, and enqueues nothing.
    cudaFuncAttributes attributes{};
    require(cudaFuncGetAttributes(&attributes, probe_kernel), "loading the kernels");
    return "";
  } catch (const Error& error) {
    cudaGetLastError();
    return error.what();
  }
}

Memory Card::allocate(std::size_t bytes) const {
  return framework.allocate ? framework.allocate(device, bytes) : allocate_bytes(bytes);
}

Memory Card::allocate_pinned(std::size_t bytes) const {
  if (framework.allocate) return framework.allocate(host_device, bytes);
  void* memory = nullptr;
  require(cudaMallocHost(&memory, bytes), "allocating pinned memory");
  return {memory, Deleter<cudaFreeHost>{}};
}

void require_no_capture(cudaStream_t stream) {
  if (is_capturing(stream)) {
    throw UsageError("run a whole step with the same optimizers before capturing one in a graph");
  }
}

// Always set, since a thread that has not yet used the card has no context.
Current::Current(const Card& card) : stream(card.framework.current_stream(card.device)) {
  require(cudaGetDevice(&previous_), "asking for the current device");
  require(cudaSetDevice(card.device), "choosing a device");
  switched_ = previous_ != card.device;
}

Current::~Current() {
  if (switched_) cudaSetDevice(previous_);
}

void CudaList::bind(Tensors tensors, std::span<const std::string> names) {
  const Current current(card_);
  if (named_ && list_->tensors().size() == tensors.size()) {
    list_->rebind(tensors, current.stream);
    return;
  }
  require_no_capture(current.stream);
  std::vector<Tensor> named(tensors.begin(), tensors.end());
  for (std::size_t t = 0; t < std::min(named.size(), names.size()); ++t) named[t].name = names[t];
  if (list_ && list_->rebound_in_a_graph()) retired_.push_back(std::move(list_));
  named_ = false;
  list_ = std::make_unique<TensorList>(named, current.stream,
                                       [this](std::size_t bytes) { return card_.allocate(bytes); });
  named_ = true;
}

void CudaList::run(Pass pass, float multiplier) {
  census_ = list_->run(pass, multiplier, Current(card_).stream);
}

Census CudaList::census() {
  const Current current(card_);
  count_host_wait();
  Census census;
  require(cudaMemcpyAsync(&census, census_, sizeof census, cudaMemcpyDefault, current.stream),
          "copying a census");
  require(cudaStreamSynchronize(current.stream), "waiting for a census");
  return census;
}

}  // namespace scalekeeper::cuda
