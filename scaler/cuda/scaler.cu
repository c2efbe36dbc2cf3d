#include "scalekeeper/cuda/scaler.hpp"

#include <optional>
#include <utility>

#include "scaler/call_order.hpp"
#include "scaler/cuda/device_ledger.hpp"
#include "scaler/engine/plan.hpp"
#include "scaler/engine/state_store.hpp"

namespace scalekeeper::cuda {

static_assert(Scaler::lag == Engine::lag);

struct Scaler::Parts {
  cudaStream_t stream;  // Of the call under way.
  engine::StateStore store;
  CudaLedger* ledger = nullptr;
  DeviceMemory<Share> shares{};  // This rank's, and then everyone's.
  std::optional<Ranks> ranks{};

  engine::StateStore& on(cudaStream_t given) {
    stream = given;
    return store;
  }

  const Decision* enqueue_check(std::uint32_t optimizer, const float* loss, TensorList& gradients,
                                Writer writer, bool then_update) {
    engine::Check check = store.begin_check(optimizer, writer);
    const bool scaled = store.setup().policy.scaling != Scaling::none;
    if (scaled && writer != Writer::nobody) require_no_fp16_in_place(gradients.tensors());
    if (ranks) {
      check.rank = ranks->rank;
      check.layout = ranks->layout;
    }
    plan_passes(check, {.scaled = true,
                        .masters = true,  // It may have some.
                        .fp16 = false,
                        .clipped_last = true,
                        .on_gpu = true});
    store.enqueue();
    const Decision* decision = ledger->run_check(check, {&gradients}, ranks ? &*ranks : nullptr,
                                                 loss, nullptr, then_update);
    if (!then_update) store.count_check(optimizer);
    return decision;
  }
};

Scaler::Scaler(const Config& config, cudaStream_t stream, ReportSink sink)
    : parts_(new Parts{stream, {config, std::move(sink), nullptr}}) {
  int device = 0;
  require(cudaGetDevice(&device), "asking for the current device");
  const auto current_stream = [parts = parts_.get()](int /*device*/) { return parts->stream; };
  auto ledger = std::make_unique<CudaLedger>(Card{device, {current_stream}}, nullptr);
  parts_->ledger = ledger.get();
  parts_->store.move_to(std::move(ledger));
  require(cudaStreamSynchronize(stream), "waiting for the stream");
}

Scaler::Scaler(Scaler&&) noexcept = default;
Scaler& Scaler::operator=(Scaler&&) noexcept = default;
Scaler::~Scaler() = default;

void Scaler::join(std::uint32_t rank, std::uint32_t count, Layout layout, AllGather all_gather) {
  if (rank >= count) throw UsageError("join() needs a rank below the count of ranks");
  Parts& parts = *parts_;
  parts.shares = allocate<Share>(std::size_t{count} + 1);
  Share* mine = parts.shares.get();
  parts.ranks = {rank, count, layout, mine, mine + 1, [&parts, mine, send = std::move(all_gather)] {
                   send(mine, mine + 1, sizeof(Share), parts.stream);
                 }};
}

const float* Scaler::scale() const { return parts_->ledger->scale(); }

const Decision* Scaler::step(const float* loss, TensorList& gradients, cudaStream_t stream) {
  require_between_steps(parts_->on(stream).checked(), "step");
  const Decision* decision =
      parts_->enqueue_check(0, loss, gradients, Writer::if_applied, /*then_update=*/true);
  poll(stream);
  return decision;
}

const Decision* Scaler::unscale(std::uint32_t optimizer, const float* loss, TensorList& gradients,
                                cudaStream_t stream) {
  parts_->on(stream);
  return parts_->enqueue_check(optimizer, loss, gradients, Writer::if_applied,
                               /*then_update=*/false);
}

const Decision* Scaler::check(std::uint32_t optimizer, const float* loss, TensorList& gradients,
                              cudaStream_t stream) {
  parts_->on(stream);
  return parts_->enqueue_check(optimizer, loss, gradients, Writer::nobody, /*then_update=*/false);
}

void Scaler::update(cudaStream_t stream) {
  require_checked(parts_->on(stream).checked());
  parts_->store.enqueue();
  parts_->store.update();
}

void Scaler::poll(cudaStream_t stream) { parts_->on(stream).poll(); }

void Scaler::synchronize(cudaStream_t stream) {
  parts_->on(stream).read();
  parts_->store.raise_failure(/*once=*/true);
}

void Scaler::set_scale(double scale, cudaStream_t stream) {
  parts_->on(stream).edit([&](auto& scaler) { scaler.set_scale(scale); });
}

void Scaler::reset(cudaStream_t stream) {
  parts_->on(stream).edit([](auto& scaler) { scaler.reset(); });
}

std::string Scaler::checkpoint(cudaStream_t stream) {
  return parts_->on(stream).read().checkpoint();
}

void Scaler::restore(std::string_view checkpoint, cudaStream_t stream) {
  parts_->on(stream).edit([&](auto& scaler) { scaler.restore(checkpoint); });
}

State Scaler::state() const { return parts_->store.last_heard().state(); }
bool Scaler::warns(Warning warning) const { return parts_->store.last_heard().warns(warning); }

}  // namespace scalekeeper::cuda
