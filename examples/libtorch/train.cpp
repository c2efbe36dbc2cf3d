// Trains a small network under fp16 autocast. Its gradients are too small for fp16 without a scale.
//
// usage: libtorch_train [--unscaled]

#include <ATen/autocast_mode.h>
#include <torch/torch.h>

#include <cstdio>
#include <exception>
#include <scalekeeper/torch.hpp>
#include <string_view>

namespace {

constexpr int steps = 200;
// Stands for a mean over far more values than this example has.
constexpr double loss_weight = 1e-7;

// LibTorch has autocast's switches, but no guard for them.
class Autocast {
 public:
  explicit Autocast(torch::DeviceType device) : device_(device) {
    at::autocast::set_autocast_dtype(device_, torch::kFloat16);
    at::autocast::set_autocast_enabled(device_, true);
  }
  Autocast(const Autocast&) = delete;
  Autocast(Autocast&&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  Autocast& operator=(Autocast&&) = delete;
  ~Autocast() {
    at::autocast::set_autocast_enabled(device_, false);
    at::autocast::clear_cache();  // It holds fp16 copies of the weights, which are about to change.
  }

 private:
  torch::DeviceType device_;
};

torch::Tensor error_on_a_batch(torch::nn::Sequential& model, torch::DeviceType device) {
  const torch::Tensor inputs = torch::randn({64, 8}).to(device);
  const Autocast autocast(device);
  return torch::mse_loss(model->forward(inputs).to(torch::kFloat32), inputs.narrow(1, 0, 1).abs());
}

void train(scalekeeper::Scaling scaling) {
  const torch::DeviceType device = torch::cuda::is_available() ? torch::kCUDA : torch::kCPU;
  torch::manual_seed(0);
  torch::nn::Sequential model(torch::nn::Linear(8, 32), torch::nn::ReLU(),
                              torch::nn::Linear(32, 1));
  model->to(device);
  torch::optim::Adam optimizer(model->parameters(), torch::optim::AdamOptions(1e-2).eps(1e-15));
  scalekeeper::GradScaler scaler(*model, {.scaling = scaling, .max_norm = 1.0});

  for (int step = 1; step <= steps; ++step) {
    optimizer.zero_grad();
    const torch::Tensor error = error_on_a_batch(model, device);
    scaler.scale(error * loss_weight).backward();
    scaler.step(optimizer);
    scaler.update();
    if (step == 1 || step % 50 == 0) {
      std::printf("step %d: error %.4f, scale %g\n", step, error.item<double>(),
                  scaler.get_scale());
    }
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const bool unscaled = argc > 1 && std::string_view(argv[1]) == "--unscaled";
  train(unscaled ? scalekeeper::Scaling::none : scalekeeper::Scaling::dynamic);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
