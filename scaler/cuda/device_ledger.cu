#include "scaler/cuda/device_ledger.hpp"

#include <utility>

#include "kernels/cuda/launch.cuh"
#include "scaler/cuda/ledger_kernels.cuh"

namespace scalekeeper::cuda {
namespace {

// CUDA forbids most waits while any stream is being captured, unless the thread says that it knows.
cudaError_t wait_even_during_a_capture(cudaEvent_t event) {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  const cudaError_t status = cudaEventSynchronize(event);
  cudaThreadExchangeStreamCaptureMode(&mode);
  return status;
}

CudaLedger::Lists lists_of(std::span<Gradients::Part* const> parts) {
  CudaLedger::Lists lists;
  for (const Gradients::Part* part : parts) {
    (part->counted ? lists.counted : lists.uncounted) = &static_cast<CudaList&>(*part->list).list();
  }
  return lists;
}

const Census* run(TensorList* list, Pass pass, const float* multiplier, cudaStream_t stream) {
  return list != nullptr ? list->run(pass, multiplier, stream) : nullptr;
}

}  // namespace

CudaLedger::CudaLedger(Card card, float* mirror) : card_(std::move(card)), mirror_(mirror) {
  const Current current(card_);
  require_no_capture(current.stream);
  resident_ = card_.allocate(sizeof(Resident));
  pinned_ = card_.allocate_pinned(copies_.size() * sizeof(engine::Dispatch));
  require(cudaMemsetAsync(resident(), 0, sizeof(Resident), current.stream), "clearing the scaler");
  for (Copy& copy : copies_) {
    cudaEvent_t event = nullptr;
    require(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
    copy.arrived.reset(event);
  }
}

// A copy must not land in memory that has found another use.
CudaLedger::~CudaLedger() {
  for (const Copy& copy : copies_) {
    if (copy.sent) wait_even_during_a_capture(copy.arrived.get());
  }
}

bool CudaLedger::capturing() const { return is_capturing(Current(card_).stream); }

const float* CudaLedger::scale() const { return &resident()->scale; }

void CudaLedger::store(const Policy& policy, const engine::Ledger& ledger) {
  launch(store_kernel, 1, 1, Current(card_).stream, resident(), policy, ledger, mirror_);
}

void CudaLedger::watch(Watched what, const float* on_device, double value) {
  launch(watch_kernel, 1, 1, Current(card_).stream, resident(), what, on_device, value);
}

void CudaLedger::check(const engine::Check& check, std::span<Gradients::Part* const> parts,
                       const Ranks* ranks, float* outputs) {
  run_check(check, lists_of(parts), ranks, nullptr, outputs, /*then_update=*/false);
}

const Decision* CudaLedger::run_check(const engine::Check& check, Lists lists, const Ranks* ranks,
                                      const float* loss, float* outputs, bool then_update) {
  const Current current(card_);
  const Pass pass = check.one_pass() ? Pass::unscale : Pass::census;
  Places places{.counted = run(lists.counted, pass, &resident()->inverse_scale, current.stream),
                .uncounted = run(lists.uncounted, pass, &resident()->inverse_scale, current.stream),
                .names = (lists.counted != nullptr ? lists.counted : lists.uncounted)->names(),
                .loss = loss,
                .outputs = outputs,
                .then_update = then_update};
  if (ranks != nullptr) {
    places.mine = ranks->mine;
    places.all = ranks->all;
    places.ranks = ranks->count;
    launch(share_kernel, 1, 1, current.stream, resident(), check, places);
    ranks->gather();
  }
  launch(decide_kernel, 1, 1, current.stream, resident(), check, places);
  if (check.multiplies) {
    run(lists.counted, Pass::multiply, &resident()->multiplier, current.stream);
    run(lists.uncounted, Pass::multiply, &resident()->multiplier, current.stream);
  }
  return &resident()->decisions[check.optimizer];
}

void CudaLedger::rescale(std::span<Gradients::Part* const> parts, Mark mark, bool all) {
  const Current current(card_);
  const Lists lists = lists_of(parts);
  launch(catch_up_kernel, 1, 1, current.stream, resident(), mark, all);
  run(lists.counted, Pass::multiply, &resident()->multiplier, current.stream);
  run(lists.uncounted, Pass::multiply, &resident()->multiplier, current.stream);
}

void CudaLedger::update(std::uint32_t notes) {
  launch(update_kernel, 1, 1, Current(card_).stream, resident(), notes);
}

engine::Dispatch* CudaLedger::destination(std::size_t slot) const {
  return static_cast<engine::Dispatch*>(pinned_.get()) + slot;
}

void CudaLedger::poll(const engine::Receiver& receiver) {
  const Current current(card_);
  const std::size_t slot = polls_++ % copies_.size();
  require(cudaMemcpyAsync(destination(slot), static_cast<engine::Dispatch*>(resident()),
                          sizeof(engine::Dispatch), cudaMemcpyDefault, current.stream),
          "copying step records");
  require(cudaEventRecord(copies_[slot].arrived.get(), current.stream), "recording an event");
  copies_[slot].sent = true;
  receive(polls_ % copies_.size(), receiver);
}

void CudaLedger::flush(const engine::Receiver& receiver) {
  count_host_wait();
  for (std::size_t i = 0; i < copies_.size(); ++i) receive((polls_ + i) % copies_.size(), receiver);
}

void CudaLedger::receive(std::size_t slot, const engine::Receiver& receiver) {
  if (!std::exchange(copies_[slot].sent, false)) return;
  require(wait_even_during_a_capture(copies_[slot].arrived.get()), "waiting for step records");
  receiver(*destination(slot));
}

}  // namespace scalekeeper::cuda
