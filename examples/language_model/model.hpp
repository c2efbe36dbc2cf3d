// A small byte-level language model: embeddings of the last few bytes, one hidden layer, a softmax.
#pragma once

#include <Eigen/Core>
#include <array>
#include <cstddef>
#include <optional>
#include <scalekeeper/origin.hpp>
#include <scalekeeper/tensor.hpp>
#include <span>
#include <string>
#include <string_view>
#include <vector>

// The weights are fp32. In half precision every activation, backward value and gradient is stored
// in fp16, and products are summed in fp32, as on a GPU.
class Model {
 public:
  static constexpr int context = 8;
  // The loss is a mean over this many tokens, of which one batch is a share, as on one rank of a
  // large run. That is what makes gradients too small for fp16.
  static constexpr float global_batch = 524288;

  explicit Model(bool half_precision);

  // The mean loss of predicting the byte at each position from the bytes before it.
  float forward(std::string_view text, std::span<const std::size_t> positions);
  void backward(float scale);
  // As backward() leaves them, with the fp32 masters that update() reads.
  [[nodiscard]] std::vector<scalekeeper::Tensor> gradients();
  // The first activation of the last forward pass that is not finite in fp16.
  [[nodiscard]] std::optional<scalekeeper::Origin> find_origin() const;
  // One step of Adam.
  void update(float learning_rate);

  // Makes the hidden activations huge and the next weights tiny. fp32 and bf16 would not notice.
  void inflate_activations();

 private:
  using Matrix = Eigen::MatrixXf;
  using HalfMatrix = Eigen::Matrix<Eigen::half, Eigen::Dynamic, Eigen::Dynamic>;

  struct Parameter {
    std::string name;
    Matrix weight;
    HalfMatrix half_gradient;
    Matrix gradient;
    Matrix mean;
    Matrix variance;
  };

  [[nodiscard]] Matrix stored(const Matrix& values) const;
  void store_gradient(Parameter& parameter, const Matrix& gradient) const;

  bool half_precision_;
  int updates_ = 0;
  std::array<Parameter, 3> parameters_;  // Embedding, hidden layer, output layer.
  std::vector<unsigned char> inputs_;
  Matrix embedded_;
  Matrix hidden_;
  Matrix logits_;
  Matrix error_;  // The probabilities less the one-hot targets.
};
