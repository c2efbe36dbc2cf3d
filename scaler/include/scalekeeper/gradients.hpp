// One optimizer's gradients, wherever they lie, as the engine takes them.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "scalekeeper/census.hpp"
#include "scalekeeper/checksums.hpp"
#include "scalekeeper/tensor.hpp"

namespace scalekeeper {

// Any other device number is that of a GPU.
inline constexpr int host_device = -1;

namespace engine {
class DeviceList;
class Gpus;
}  // namespace engine

// Keep one for each optimizer and fill it anew for each step, since it holds on to what it has set
// up on the GPUs.
class Gradients {
 public:
  // The tensors on one device that are counted, or those that are not. Each has its parameter's
  // position, and the other positions have a count of 0.
  struct Part {
    int device = host_device;
    bool counted = true;
    bool in_use = false;
    std::vector<Tensor> tensors{};
    std::shared_ptr<engine::DeviceList> list{};
  };

  // Gradients that the kernels cannot take, which the caller measures and multiplies.
  struct Others {
    std::function<Census(float multiplier)> census;
    std::function<void(float multiplier)> multiply;
  };

  // `gpus` is needed only for tensors on a GPU.
  explicit Gradients(std::shared_ptr<engine::Gpus> gpus = nullptr) : gpus_(std::move(gpus)) {}

  // Forgets the tensors, and makes room for this many parameters.
  void clear(std::size_t count);
  // A tensor that is not `counted` is checked and unscaled, but another rank adds it to the norm.
  // One that was put before, at any position, is left out.
  void put(std::size_t position, const Tensor& tensor, int device = host_device,
           bool counted = true);
  void put_others(Others others) { others_ = std::move(others); }
  // By position, for reports.
  void set_names(std::vector<std::string> names);

  // Runs the pass on every device at once. It waits only for a census. `checksums` are for
  // weights on the host.
  Census run(Pass pass, float multiplier, cpu::Checksums* checksums = nullptr);

  [[nodiscard]] bool empty() const;
  // The GPU that holds every one of them.
  [[nodiscard]] std::optional<int> only_gpu() const;
  [[nodiscard]] bool has_gpu() const;
  [[nodiscard]] bool has_masters() const { return has_masters_; }
  // A fused optimizer would not unscale these as the kernels do.
  [[nodiscard]] bool must_be_written() const { return has_masters_ || has_twins_ || others_; }
  // The position of the first one that would be written in fp16.
  [[nodiscard]] std::optional<std::size_t> first_fp16() const { return first_fp16_; }
  [[nodiscard]] std::string_view name(std::size_t position) const;

  // Those in use, each with its list on the device brought up to date.
  std::vector<Part*> bound_parts();

 private:
  Part& part_for(int device, bool counted);
  bool is_new(const void* destination);

  std::shared_ptr<engine::Gpus> gpus_;
  std::size_t count_ = 0;
  std::vector<Part> parts_;
  std::optional<Others> others_;
  std::vector<std::string> names_;
  std::vector<const void*> destinations_;  // A hash set, which allocates nothing after a clear().
  bool has_masters_ = false;
  bool has_twins_ = false;
  std::optional<std::size_t> first_fp16_;
};

}  // namespace scalekeeper
