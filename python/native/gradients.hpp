// Fills the engine's `Gradients` from PyTorch's tensors.
#pragma once

#include <cstdint>
#include <vector>

#include "python/native/torch.hpp"
#include "scalekeeper/gradients.hpp"

namespace scalekeeper::python {

// It keeps the tensors alive until it is cleared.
class TorchGradients : public Gradients {
 public:
  TorchGradients() : Gradients(gpus()) {}

  // Whether these parameter groups hold other parameters than when this was last asked.
  bool changed(nb::handle groups);

  void start(std::size_t count);
  // Whether the kernels can work on the tensor as it is. If so, it is kept at `position`.
  // Its results go to `master`, unless that is None.
  bool add(std::size_t position, nb::handle tensor, nb::handle master, bool counted);

  // After start(), these two return the positions that they leave to the caller. `counted` has a
  // byte for each position, or none if all are counted.

  // A parameter that is not its own leaf is the master of that leaf. If the leaf has a dense fp16
  // gradient, this adds it, with the position's buffer as its destination and as the master's
  // gradient.
  std::vector<std::size_t> lend(const nb::list& leaves, const nb::list& parameters,
                                const nb::list& buffers, const nb::bytes& counted);
  // Adds the gradient of each parameter whose position is still empty.
  std::vector<std::size_t> collect(const nb::list& parameters, const nb::bytes& counted);
  // Starts anew with tensors, which may be None, and their masters unless there are none.
  std::vector<std::size_t> collect_tensors(const nb::list& tensors, const nb::list& masters);

  // A byte for each position: 1 where there is a gradient.
  [[nodiscard]] nb::bytes present() const { return nb::bytes(present_.data(), present_.size()); }

 private:
  void keep(std::size_t position, const View& view, nb::handle tensor, nb::handle master,
            bool counted);

  std::vector<const PyObject*> parameters_;  // The caller keeps them alive.
  std::vector<nb::object> owners_;
  std::vector<std::uint8_t> present_;
};

void bind_gradients(nb::module_& module);

}  // namespace scalekeeper::python
