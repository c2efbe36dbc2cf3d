#include "scalekeeper/cuda/scaler.hpp"

#include <array>
#include <string>
#include <type_traits>
#include <utility>

#include "kernels/cuda/launch.cuh"
#include "scaler/call_order.hpp"
#include "scaler/checkpoint.hpp"
#include "scaler/cuda/resident.cuh"

namespace scalekeeper::cuda {
namespace {

// A copy of the ring on its way to the host.
class Parcel {
 public:
  Parcel() {
    void* memory = nullptr;
    require(cudaMallocHost(&memory, sizeof(Ring)), "allocating pinned memory");
    ring_.reset(static_cast<Ring*>(memory));
    cudaEvent_t event = nullptr;
    require(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
    arrived_.reset(event);
  }

  void send(const Ring* from, cudaStream_t stream) {
    require(cudaMemcpyAsync(ring_.get(), from, sizeof(Ring), cudaMemcpyDefault, stream),
            "copying step records");
    require(cudaEventRecord(arrived_.get(), stream), "recording an event");
    sent_ = true;
  }

  // Null if nothing was sent.
  const Ring* receive() {
    if (!std::exchange(sent_, false)) return nullptr;
    require(cudaEventSynchronize(arrived_.get()), "waiting for step records");
    return ring_.get();
  }

 private:
  std::unique_ptr<Ring, Deleter<cudaFreeHost>> ring_;
  std::unique_ptr<std::remove_pointer_t<cudaEvent_t>, Deleter<cudaEventDestroy>> arrived_;
  bool sent_ = false;
};

template <class T>
void copy_now(T* to, const T* from, cudaStream_t stream) {
  require(cudaMemcpyAsync(to, from, sizeof(T), cudaMemcpyDefault, stream), "copying the scaler");
  require(cudaStreamSynchronize(stream), "waiting for the stream");
}

bool capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  require(cudaStreamIsCapturing(stream, &status), "asking about a capture");
  return status != cudaStreamCaptureStatusNone;
}

}  // namespace

struct Scaler::Parts {
  Setup setup;
  DeviceMemory<Resident> resident = allocate<Resident>();
  machine::Optimizers checked = 0;  // In the step that is being enqueued.
  std::array<std::shared_ptr<const std::vector<std::string>>, max_optimizers> names{};

  std::array<Parcel, lag + 1> parcels{};
  std::uint64_t polls = 0;
  std::uint64_t delivered = 0;  // Records.
  Journal journal{};
  State state = State::warmup;

  const Decision* enqueue_check(std::uint32_t optimizer, const float* loss, TensorList& gradients,
                                bool writes, bool then_update, cudaStream_t stream) {
    require_unchecked(checked, optimizer);
    // Clipping needs the norm before it can write. Without it, one pass does both.
    const bool one_pass = writes && !setup.config.max_norm;
    const Census* census =
        gradients.run(one_pass ? Pass::unscale : Pass::census, &resident->inverse_scale, stream);
    launch(check_kernel, 1, 1, stream, resident.get(),
           CheckArguments{optimizer, loss, census, one_pass, then_update});
    const Decision* decision = &resident->decisions[optimizer];
    if (writes && !one_pass) gradients.run(Pass::multiply, &decision->multiplier, stream);
    checked = then_update ? 0 : checked | machine::bit(optimizer);
    names[optimizer] = gradients.names();
    return decision;
  }

  void deliver(const Ring* ring) {
    if (ring == nullptr) return;
    if (ring->written - delivered > Ring::capacity) skip_lost_records(*ring);
    for (; delivered < ring->written; ++delivered) {
      const Record& record = ring->records[delivered % Ring::capacity];
      const auto& known = names[record.optimizer];
      const std::uint32_t tensor = record.findings.census.first.tensor;
      state = record.state_after;
      journal.write(setup, record,
                    known && tensor < known->size() ? TensorName((*known)[tensor]) : TensorName());
    }
  }

  void skip_lost_records(const Ring& ring) {
    delivered = ring.written - Ring::capacity;
    journal.check_count = 0;
    setup.notify(0, "the reports of some steps before step " +
                        std::to_string(ring.records[delivered % Ring::capacity].step + 1) +
                        " were lost; call poll() after each launch of a graph");
  }

  void exchange_parcels(cudaStream_t stream) {
    parcels[polls++ % parcels.size()].send(&resident->ring, stream);
    deliver(parcels[polls % parcels.size()].receive());
  }

  void drain(cudaStream_t stream) {
    exchange_parcels(stream);
    for (std::size_t i = 1; i < parcels.size(); ++i)
      deliver(parcels[(polls + i) % parcels.size()].receive());
  }

  void raise_failure() const {
    if (state == State::failed && setup.config.on_failure == OnFailure::raise) {
      throw TrainingFailed(journal.failure_report(setup));
    }
  }

  // No parcel may be on its way.
  void install(const Snapshot& snapshot, cudaStream_t stream) {
    const auto fresh = std::make_unique<Resident>();
    fresh->policy = setup.policy;
    fresh->core = snapshot.core;
    fresh->publish({});
    copy_now(resident.get(), fresh.get(), stream);
    journal = snapshot.journal;
    checked = journal.checked();
    state = snapshot.core.state;
    delivered = 0;
  }
};

Scaler::Scaler(const Config& config, cudaStream_t stream, ReportSink sink)
    : parts_(new Parts{Setup(config, std::move(sink))}) {
  parts_->install({Core::fresh(parts_->setup.policy), {}}, stream);
}

Scaler::Scaler(Scaler&&) noexcept = default;
Scaler& Scaler::operator=(Scaler&&) noexcept = default;
Scaler::~Scaler() = default;

const float* Scaler::scale() const { return &parts_->resident->scale; }

const Decision* Scaler::step(const float* loss, TensorList& gradients, cudaStream_t stream) {
  require_between_steps(parts_->checked, "step");
  const Decision* decision =
      parts_->enqueue_check(0, loss, gradients, /*writes=*/true, /*then_update=*/true, stream);
  if (!capturing(stream)) poll(stream);
  return decision;
}

const Decision* Scaler::unscale(std::uint32_t optimizer, const float* loss, TensorList& gradients,
                                cudaStream_t stream) {
  return parts_->enqueue_check(optimizer, loss, gradients, /*writes=*/true, /*then_update=*/false,
                               stream);
}

const Decision* Scaler::check(std::uint32_t optimizer, const float* loss, TensorList& gradients,
                              cudaStream_t stream) {
  return parts_->enqueue_check(optimizer, loss, gradients, /*writes=*/false, /*then_update=*/false,
                               stream);
}

void Scaler::update(cudaStream_t stream) {
  require_checked(parts_->checked);
  launch(update_kernel, 1, 1, stream, parts_->resident.get());
  parts_->checked = 0;
  if (!capturing(stream)) poll(stream);
}

void Scaler::poll(cudaStream_t stream) {
  parts_->exchange_parcels(stream);
  parts_->raise_failure();
}

void Scaler::synchronize(cudaStream_t stream) {
  parts_->drain(stream);
  parts_->raise_failure();
}

void Scaler::set_scale(double scale, cudaStream_t stream) {
  const std::int32_t exponent = requested_exponent(parts_->checked, parts_->setup.policy, scale);
  launch(reseed_kernel, 1, 1, stream, parts_->resident.get(), exponent);
  parts_->drain(stream);
}

void Scaler::reset(cudaStream_t stream) {
  parts_->drain(stream);
  parts_->install({Core::fresh(parts_->setup.policy), {}}, stream);
}

std::string Scaler::checkpoint(cudaStream_t stream) {
  parts_->drain(stream);
  Snapshot snapshot{{}, parts_->journal};
  copy_now(&snapshot.core, &parts_->resident->core, stream);
  return save(snapshot);
}

void Scaler::restore(std::string_view checkpoint, cudaStream_t stream) {
  parts_->drain(stream);
  parts_->install(load(checkpoint, parts_->setup), stream);
}

State Scaler::state() const { return parts_->state; }
bool Scaler::warns(Warning warning) const { return parts_->journal.warns(warning); }

}  // namespace scalekeeper::cuda
