// Lists of PyTorch's tensors, by device, for the kernels to run over.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "python/native/view.hpp"
#include "scalekeeper/evidence.hpp"

#ifdef SCALEKEEPER_WITH_CUDA
#include "scalekeeper/cuda/kernels.hpp"
#endif

namespace scalekeeper::python {

// One optimizer's gradients. Each has its parameter's position, with a count of 0 where there is
// none or it lives on another device.
class Gradients {
 public:
  Gradients() = default;
  Gradients(const Gradients&) = delete;
  Gradients(Gradients&&) = delete;
  Gradients& operator=(const Gradients&) = delete;
  Gradients& operator=(Gradients&&) = delete;
  ~Gradients() = default;

  // Forgets the tensors, and makes room for this many.
  void clear(std::size_t count);
  // Whether the kernels can work on the tensor as it is. If so, it is kept at `position`.
  // Its results go to `master`, unless that is None.
  bool put(std::size_t position, nb::handle tensor, nb::handle master = Py_None);
  // Puts every gradient of these parameter groups. Returns (position, parameter) of the others.
  // A gradient is only the destination if `sources` has its values, under the parameter's id.
  nb::list collect(nb::handle groups, const nb::dict& sources);
  // Puts each tensor with its master. Returns the positions of the others.
  std::vector<std::size_t> collect_pairs(const nb::list& tensors, const nb::list& masters);

  [[nodiscard]] std::vector<int> devices() const;
  // A byte for each position: 1 where there is a gradient.
  [[nodiscard]] nb::bytes present() const;
  [[nodiscard]] bool has_fp16() const { return has_fp16_; }

  // Some values have still to be written to their masters.
  [[nodiscard]] bool awaits_write() const { return awaits_write_; }

  // On a GPU it waits, if it takes a census. Once written, masters stand for their tensors.
  Census run(int device, Pass pass, float multiplier, std::uintptr_t stream);

#ifdef SCALEKEEPER_WITH_CUDA
  // For the scaler on the device, whose reports come after the tensors are gone.
  void set_names(std::vector<std::string> names);
  cuda::TensorList& on_device(int device, cudaStream_t stream);
#endif

 private:
  struct Table {
    std::vector<Tensor> tensors;
    bool in_use = false;
#ifdef SCALEKEEPER_WITH_CUDA
    std::vector<Tensor> uploaded;
    std::unique_ptr<cuda::TensorList> list;
#endif
  };

  std::size_t count_ = 0;
  bool has_fp16_ = false;
  bool awaits_write_ = false;
  std::map<int, Table> tables_;
  std::vector<nb::object> owners_;
  std::vector<std::string> names_;
};

void bind_gradients(nb::module_& module);
void bind_resident(nb::module_& module);

#ifdef SCALEKEEPER_WITH_CUDA
inline cudaStream_t stream_at(std::uintptr_t address) {
  return reinterpret_cast<cudaStream_t>(address);  // NOLINT(*-no-int-to-ptr)
}
#endif

}  // namespace scalekeeper::python
