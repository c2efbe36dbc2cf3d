// Keeps each parameter's gradient either unscaled or at the present scale, and knows which.
//
// A gradient that waits for its optimizer is multiplied along when the scale moves. One that was
// unscaled is scaled again before a backward pass adds to it, or a check reads it.
#pragma once

#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/types.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "scalekeeper/engine.hpp"
#include "scalekeeper/libtorch/gradients.hpp"

namespace scalekeeper::libtorch {

// Does not keep its tensor alive, but keeps its address from being given to another.
class WeakTensor {
 public:
  explicit WeakTensor(const torch::Tensor& tensor) : impl_(tensor.getIntrusivePtr()) {}

  [[nodiscard]] bool expired() const { return impl_.expired(); }
  [[nodiscard]] torch::Tensor lock() const { return torch::Tensor(impl_.lock()); }
  [[nodiscard]] bool is(const torch::Tensor& tensor) const {
    return impl_._unsafe_get_target() == tensor.unsafeGetTensorImpl();
  }

 private:
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> impl_;
};

class Parameter : public std::enable_shared_from_this<Parameter> {
 public:
  Parameter(const torch::Tensor& tensor, std::shared_ptr<Engine> engine)
      : tensor_(tensor), engine_(std::move(engine)) {}
  Parameter(const Parameter&) = delete;
  Parameter(Parameter&&) = delete;
  Parameter& operator=(const Parameter&) = delete;
  Parameter& operator=(Parameter&&) = delete;
  ~Parameter() {
    if (const torch::Tensor tensor = tensor_.lock(); tensor.defined() && hook_) {
      tensor.remove_hook(*hook_);
    }
  }

  std::string name;

  // A frozen parameter takes no hook, so this is called again in each step.
  void watch_backward_passes(const torch::Tensor& tensor) {
    if (hook_ || !tensor.requires_grad()) return;
    hook_ = tensor.register_hook([self = weak_from_this()](const torch::Tensor& /*incoming*/) {
      if (const auto parameter = self.lock()) parameter->before_accumulation();
    });
  }

  [[nodiscard]] bool expired() const { return tensor_.expired(); }

  // Whether it has a gradient that no check has seen.
  [[nodiscard]] bool has_new_gradient() const {
    const torch::Tensor now = gradient();
    if (!now.defined()) return false;
    return !unscaled_ || (used_ && !(used_->gradient.is(now) && used_->version == now._version()));
  }

  void before_check() {
    if (!has_new_gradient()) multiply(engine_->read().scale());
    unscaled_ = false;
    used_.reset();
  }

  // Until mark_used(), the user may change or replace the gradient, and it counts as unscaled.
  void mark_unscaled() { unscaled_ = gradient().defined(); }

  // From now on, a gradient that is set by hand counts as a scaled one.
  void mark_used() {
    if (const torch::Tensor now = gradient(); unscaled_ && !used_ && now.defined()) {
      used_ = Stamp{WeakTensor(now), now._version()};
    } else if (!now.defined()) {
      unscaled_ = false;
    }
  }

  void follow_scale(float ratio) {
    if (ratio != 1 && has_new_gradient()) multiply(ratio);
  }

 private:
  struct Stamp {
    WeakTensor gradient;
    std::int64_t version;
  };

  [[nodiscard]] torch::Tensor gradient() const {
    const torch::Tensor tensor = tensor_.lock();
    return tensor.defined() ? tensor.grad() : tensor;
  }

  void multiply(float factor) const {
    if (factor != 1 && gradient().defined()) gradient_values(tensor_.lock()).mul_(factor);
  }

  // On one of autograd's threads. The engine's state is on the host, so reading it changes nothing.
  void before_accumulation() {
    if (unscaled_ && (!used_ || used_->gradient.is(gradient()))) multiply(engine_->read().scale());
    unscaled_ = false;
    used_.reset();
  }

  WeakTensor tensor_;
  std::shared_ptr<Engine> engine_;
  std::optional<unsigned> hook_;
  bool unscaled_ = false;
  std::optional<Stamp> used_;
};

class Parameters {
 public:
  explicit Parameters(std::shared_ptr<Engine> engine) : engine_(std::move(engine)) {}

  Parameter& of(const torch::Tensor& tensor) {
    std::shared_ptr<Parameter>& known = known_[tensor.unsafeGetTensorImpl()];
    if (!known) known = std::make_shared<Parameter>(tensor, engine_);
    known->watch_backward_passes(tensor);
    return *known;
  }

  // The scale may move before the optimizer of a loss's parameters has ever been seen.
  void find_under(const torch::Tensor& loss) {
    std::vector<torch::autograd::Node*> pending{loss.grad_fn().get()};
    std::unordered_set<torch::autograd::Node*> seen{nullptr};
    while (!pending.empty()) {
      torch::autograd::Node* node = pending.back();
      pending.pop_back();
      if (!seen.insert(node).second) continue;
      for (const auto& edge : node->next_edges()) pending.push_back(edge.function.get());
      if (!node->next_edges().empty()) continue;
      if (auto* leaf = dynamic_cast<torch::autograd::AccumulateGrad*>(node)) of(leaf->variable);
    }
  }

  // `ratio` is that of the new scale to the old.
  void end_step(float ratio) {
    std::erase_if(known_, [](const auto& entry) { return entry.second->expired(); });
    for (const auto& [address, parameter] : known_) {
      parameter->mark_used();
      parameter->follow_scale(ratio);
    }
  }

 private:
  std::shared_ptr<Engine> engine_;
  std::unordered_map<const c10::TensorImpl*, std::shared_ptr<Parameter>> known_;
};

}  // namespace scalekeeper::libtorch
