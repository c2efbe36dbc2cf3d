// Hands LibTorch's gradients, of any type and layout, to the engine.
#pragma once

#include <torch/types.h>

#include <algorithm>
#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "scalekeeper/gradients.hpp"
#include "scalekeeper/kernels.hpp"
#include "scalekeeper/report.hpp"

// Linking `scalekeeper::cuda` defines it.
#ifdef SCALEKEEPER_LINKS_CUDA
#include <c10/cuda/CUDAStream.h>

#include "scalekeeper/cuda/gpus.hpp"
#endif

namespace scalekeeper::libtorch {

// The GPUs, with LibTorch's current streams and its allocators. Null without the CUDA kernels.
inline std::shared_ptr<engine::Gpus> gpus() {
#ifdef SCALEKEEPER_LINKS_CUDA
  const auto current_stream = [](int device) {
    return c10::cuda::getCurrentCUDAStream(static_cast<c10::DeviceIndex>(device)).stream();
  };
  const auto allocate = [](int device, std::size_t bytes) {
    const torch::TensorOptions options(torch::kByte);
    const auto owner = std::make_shared<torch::Tensor>(
        at::empty({static_cast<std::int64_t>(bytes)}, device == host_device
                                                          ? options.pinned_memory(true)
                                                          : options.device(torch::kCUDA, device)));
    return cuda::Memory(owner, owner->data_ptr());
  };
  return cuda::gpus({current_stream, allocate});
#else
  return nullptr;
#endif
}

// The type, if the kernels take it.
inline std::optional<DType> dtype_of(const torch::Tensor& tensor) {
  if (tensor.scalar_type() == torch::kFloat32) return DType::fp32;
  if (tensor.scalar_type() == torch::kFloat16) return DType::fp16;
  if (tensor.scalar_type() == torch::kBFloat16) return DType::bf16;
  return std::nullopt;
}

// A real, strided view of the values in a parameter's gradient, each of which can be written.
inline torch::Tensor gradient_values(const torch::Tensor& parameter) {
  torch::Tensor& gradient = parameter.mutable_grad();
  // Entries with the same index overflow only in their sum.
  if (gradient.is_sparse() && !gradient.is_coalesced()) gradient = gradient.coalesce();
  if (gradient.layout() == torch::kStrided) {
    if (std::ranges::count(gradient.strides(), 0) > 0) gradient = gradient.contiguous();
    if (gradient.is_conj()) gradient = gradient.resolve_conj();
  }
  torch::Tensor values = gradient.requires_grad() ? gradient.detach() : gradient;
  if (values.layout() != torch::kStrided) values = values.values();
  return values.is_complex() ? at::view_as_real(values) : values;
}

// One optimizer's gradients, from collect() until the parameters' next backward pass.
class GradientList {
 public:
  explicit GradientList(const std::shared_ptr<engine::Gpus>& gpus)
      : gradients_(gpus), has_gpus_(gpus != nullptr) {}

  // Throws UsageError for a gradient that is fp16 and `scaled`, or on a GPU that has no kernels.
  Gradients& collect(const std::vector<torch::Tensor>& parameters, std::vector<std::string> names,
                     bool scaled) {
    gradients_.clear(parameters.size());
    gradients_.set_names(std::move(names));
    Others others;
    for (std::size_t position = 0; position < parameters.size(); ++position) {
      if (!parameters[position].grad().defined()) continue;
      const torch::Tensor values = gradient_values(parameters[position]);
      require_served(position, values, scaled);
      const bool has_kernels = (values.is_cpu() || values.is_cuda()) && dtype_of(values);
      if (has_kernels && values.is_non_overlapping_and_dense()) {
        gradients_.put(position, view_of(values),
                       values.is_cpu() ? host_device : values.get_device());
      } else if (std::ranges::none_of(others, [&](const Other& other) {
                   return other.values.data_ptr() == values.data_ptr();
                 })) {
        others.push_back({position, values});
      }
    }
    if (!others.empty()) put_others(others);
    return gradients_;
  }

  // Lets go of the tensors, so that `zero_grad()` can free them.
  void release() { gradients_.clear(0); }

 private:
  // A gradient that the kernels cannot take where it lies, such as one in fp64.
  struct Other {
    std::size_t position;
    torch::Tensor values;
  };
  using Others = std::vector<Other>;

  static Tensor view_of(const torch::Tensor& values) {
    return {.data = values.data_ptr(),
            .count = static_cast<std::size_t>(values.numel()),
            .dtype = dtype_of(values).value_or(DType::fp32)};
  }

  void require_served(std::size_t position, const torch::Tensor& values, bool scaled) const {
    const auto refuse = [&](const char* reason) {
      const std::string name(gradients_.name(position));
      throw UsageError("the gradient of parameter " +
                       (name.empty() ? std::to_string(position) : name) + reason);
    };
    if (scaled && values.scalar_type() == torch::kFloat16) {
      refuse(
          " is fp16, so its small values would underflow when it is unscaled; keep the parameters "
          "in fp32, and run the model under autocast");
    }
    if (values.is_cuda() && !has_gpus_) {
      refuse(" is on a GPU, but this program has no kernels for one; link scalekeeper::cuda");
    }
  }

  // Each is measured in a copy on the host, and multiplied by LibTorch.
  void put_others(const Others& others) {
    const auto census = [others](float multiplier) {
      Census all;
      for (const auto& [position, values] : others) {
        const auto dtype = dtype_of(values) ? values.scalar_type() : torch::kFloat32;
        const torch::Tensor copy = values.cpu().to(dtype).contiguous();
        const Tensor view = view_of(copy);
        Census found = cpu::run(Pass::census, {&view, 1}, multiplier);
        if (found.offenders() > 0) found.first.tensor = position;
        all = merge(all, found);
      }
      return all;
    };
    const auto multiply = [others](float multiplier) {
      for (const Other& other : others) other.values.mul_(multiplier);
    };
    gradients_.put_others({census, multiply});
  }

  Gradients gradients_;
  bool has_gpus_;
};

}  // namespace scalekeeper::libtorch
