// Streams, events, graphs and memory of the emulated device.
#include <cuda_runtime_api.h>

#include <cstdlib>
#include <cstring>
#include <deque>
#include <set>
#include <utility>
#include <vector>

#include "kernels/emulator/grid.hpp"

// NOLINTBEGIN(readability-identifier-naming): these names are CUDA's
using Work = std::function<void()>;

struct CUgraph_st {
  std::vector<Work> work;
};

struct CUstream_st {
  static inline bool eager = false;
  std::deque<Work> queue;
  std::size_t done = 0;
  cudaGraph_t capture = nullptr;

  cudaError_t enqueue(Work work) {
    if (capture != nullptr) {
      capture->work.push_back(std::move(work));
    } else {
      queue.push_back(std::move(work));
      if (eager) run_until(enqueued());
    }
    return cudaSuccess;
  }

  [[nodiscard]] std::size_t enqueued() const { return done + queue.size(); }

  void run_until(std::size_t count) {
    for (; done < count; ++done, queue.pop_front()) queue.front()();
  }
};

struct CUevent_st {
  cudaStream_t stream = nullptr;
  std::size_t position = 0;
};

namespace {

scalekeeper::emulator::Calls counted;
cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

CUstream_st& resolve(cudaStream_t stream) {
  static CUstream_st default_stream;
  return stream != nullptr ? *stream : default_stream;
}

std::set<cudaStream_t>& streams() {
  static std::set<cudaStream_t> live{&resolve(nullptr)};
  return live;
}

// What cannot be captured fails while any stream is capturing, as in the global capture mode.
bool capturing() {
  if (capture_mode == cudaStreamCaptureModeRelaxed) return false;
  for (cudaStream_t stream : streams()) {
    if (stream->capture != nullptr) return true;
  }
  return false;
}

}  // namespace

const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorStreamCaptureUnsupported) return "not permitted while capturing";
  return error == cudaSuccess ? "no error" : "invalid argument";
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) { return device == 0 ? cudaSuccess : cudaErrorInvalidValue; }

cudaError_t cudaMalloc(void** memory, std::size_t bytes) {
  if (capturing()) return cudaErrorStreamCaptureUnsupported;
  ++counted.allocations;
  if (posix_memalign(memory, 256, bytes) != 0) return cudaErrorInvalidValue;
  std::memset(*memory, 0xff, bytes);  // New memory holds NaN, not zeros.
  return cudaSuccess;
}

// Like the real one, it waits for the device.
cudaError_t cudaFree(void* memory) {
  for (cudaStream_t stream : streams()) stream->run_until(stream->enqueued());
  std::free(memory);  // NOLINT(*-no-malloc)
  return cudaSuccess;
}

cudaError_t cudaMallocHost(void** memory, std::size_t bytes) { return cudaMalloc(memory, bytes); }
cudaError_t cudaFreeHost(void* memory) { return cudaFree(memory); }

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  return resolve(stream).enqueue([=] {
    if (bytes > 0) std::memcpy(to, from, bytes);
  });
}

cudaError_t cudaMemsetAsync(void* to, int value, std::size_t bytes, cudaStream_t stream) {
  return resolve(stream).enqueue([=] { std::memset(to, value, bytes); });
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  streams().insert(*stream = new CUstream_st);
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  stream->run_until(stream->enqueued());
  streams().erase(stream);
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (capturing()) return cudaErrorStreamCaptureUnsupported;
  ++counted.stream_waits;
  resolve(stream).run_until(resolve(stream).enqueued());
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  if (capturing()) return cudaErrorStreamCaptureUnsupported;
  *event = {&resolve(stream), resolve(stream).enqueued()};
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  if (capturing()) return cudaErrorStreamCaptureUnsupported;
  if (streams().contains(event->stream)) event->stream->run_until(event->position);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  if (stream == nullptr) return cudaErrorStreamCaptureUnsupported;
  stream->capture = new CUgraph_st;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  *graph = stream->capture;
  stream->capture = nullptr;
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = resolve(stream).capture != nullptr ? cudaStreamCaptureStatusActive
                                               : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  *executable = new CUgraph_st(*graph);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  for (const Work& work : executable->work) resolve(stream).enqueue(work);
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return cudaGraphDestroy(executable);
}
// NOLINTEND(readability-identifier-naming)

namespace scalekeeper::emulator {

const Calls& calls() { return counted; }

void run_at_once() { CUstream_st::eager = true; }

std::size_t backlog(cudaStream_t stream) { return resolve(stream).queue.size(); }

cudaError_t enqueue_kernel(unsigned blocks, unsigned threads, cudaStream_t stream, Work body) {
  if (blocks == 0 || threads == 0 || threads > 1024) return cudaErrorInvalidValue;
  ++counted.launches;
  return resolve(stream).enqueue([=, body = std::move(body)] { run_grid(blocks, threads, body); });
}

}  // namespace scalekeeper::emulator
