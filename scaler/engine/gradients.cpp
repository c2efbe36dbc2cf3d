#include "scalekeeper/gradients.hpp"

#include <algorithm>
#include <bit>
#include <stdexcept>

#include "scalekeeper/kernels.hpp"
#include "scaler/engine/gpus.hpp"

namespace scalekeeper {

void Gradients::clear(std::size_t count) {
  count_ = count;
  for (Part& part : parts_) part.in_use = false;
  others_.reset();
  destinations_.assign(std::bit_ceil(2 * count), nullptr);
  has_masters_ = has_twins_ = false;
  first_fp16_.reset();
}

void Gradients::put(std::size_t position, const Tensor& tensor, int device, bool counted) {
  Tensor& place = part_for(device, counted).tensors.at(position);
  if (tensor.count == 0) return;
  if (!is_new(tensor.master != nullptr ? tensor.master : tensor.data)) {
    has_twins_ = true;
    return;
  }
  place = tensor;
  has_masters_ = has_masters_ || tensor.master != nullptr;
  if (tensor.dtype == DType::fp16 && tensor.master == nullptr && !first_fp16_) {
    first_fp16_ = position;
  }
}

Gradients::Part& Gradients::part_for(int device, bool counted) {
  auto part = std::ranges::find_if(
      parts_, [&](const Part& each) { return each.device == device && each.counted == counted; });
  if (part == parts_.end()) {
    if (device != host_device && !gpus_) {
      throw std::invalid_argument("a gradient is on a GPU, but Gradients was not given the GPUs");
    }
    part = parts_.insert(part, {.device = device, .counted = counted});
  }
  if (!std::exchange(part->in_use, true)) part->tensors.assign(count_, {});
  return *part;
}

bool Gradients::is_new(const void* destination) {
  const std::size_t mask = destinations_.size() - 1;
  std::size_t slot = reinterpret_cast<std::uintptr_t>(destination) * 0x9e3779b97f4a7c15U >> 32;
  for (std::size_t tries = 0; tries <= mask; ++tries, ++slot) {
    const void*& held = destinations_[slot & mask];
    if (held == destination) return false;
    if (held == nullptr) {
      held = destination;
      return true;
    }
  }
  throw std::invalid_argument("more gradients were put than clear() made room for");
}

void Gradients::set_names(std::vector<std::string> names) {
  if (names == names_) return;
  names_ = std::move(names);
  for (const Part& part : parts_) {
    if (part.list) part.list->forget_names();
  }
}

std::string_view Gradients::name(std::size_t position) const {
  return position < names_.size() ? names_[position] : std::string_view();
}

bool Gradients::empty() const { return !others_ && std::ranges::none_of(parts_, &Part::in_use); }

bool Gradients::has_gpu() const {
  return std::ranges::any_of(
      parts_, [](const Part& part) { return part.in_use && part.device != host_device; });
}

std::optional<int> Gradients::only_gpu() const {
  std::optional<int> gpu;
  for (const Part& part : parts_) {
    if (!part.in_use) continue;
    if (part.device == host_device || gpu.value_or(part.device) != part.device) return std::nullopt;
    gpu = part.device;
  }
  return others_ ? std::nullopt : gpu;
}

std::vector<Gradients::Part*> Gradients::bound_parts() {
  std::vector<Part*> bound;
  for (Part& part : parts_) {
    if (!part.in_use) continue;
    if (part.device != host_device) {
      if (!part.list) part.list = gpus_->make_list(part.device);
      part.list->bind(part.tensors, names_);
    }
    bound.push_back(&part);
  }
  return bound;
}

Census Gradients::run(Pass pass, float multiplier, cpu::Checksums* checksums) {
  const std::vector<Part*> parts = bound_parts();
  for (Part* part : parts) {
    if (part->list) part->list->run(pass, multiplier);
  }
  Census all;
  if (others_ && takes_census(pass)) all = others_->census(multiplier);
  if (others_ && pass != Pass::census) others_->multiply(multiplier);
  for (Part* part : parts) {
    if (part->list && !takes_census(pass)) continue;
    const Census found =
        part->list ? part->list->census() : cpu::run(pass, part->tensors, multiplier, checksums);
    all = merge(all, part->counted ? found : engine::without_norm(found));
  }
  if (pass == Pass::unscale && std::exchange(has_masters_, false)) {
    // A later pass works on what this one wrote.
    for (Part* part : parts) {
      for (Tensor& each : part->tensors) {
        if (each.master != nullptr) each = {.data = each.master, .count = each.count};
      }
    }
  }
  return all;
}

}  // namespace scalekeeper
