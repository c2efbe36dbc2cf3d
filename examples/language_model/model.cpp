#include "model.hpp"

#include <cmath>
#include <random>

namespace {

constexpr Eigen::Index vocabulary = 256;
constexpr Eigen::Index width = 12;
constexpr Eigen::Index hidden_units = 96;

}  // namespace

Model::Model(bool half_precision) : half_precision_(half_precision) {
  std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp): runs are compared
  const auto make = [&](const char* name, Eigen::Index rows, Eigen::Index columns, float spread) {
    std::normal_distribution<float> normal(0, spread);
    const Matrix zeros = Matrix::Zero(rows, columns);
    return Parameter{name,
                     Matrix::NullaryExpr(rows, columns, [&] { return normal(random); }),
                     zeros.cast<Eigen::half>(),
                     zeros,
                     zeros,
                     zeros};
  };
  parameters_ = {make("embedding", width, vocabulary, 1),
                 make("hidden", hidden_units, context * width, 0.1F),
                 make("output", vocabulary, hidden_units, 0.02F)};
}

Model::Matrix Model::stored(const Matrix& values) const {
  if (!half_precision_) return values;
  return values.cast<Eigen::half>().eval().cast<float>();
}

void Model::store_gradient(Parameter& parameter, const Matrix& gradient) const {
  if (half_precision_) {
    parameter.half_gradient = gradient.cast<Eigen::half>();
  } else {
    parameter.gradient = gradient;
  }
}

float Model::forward(std::string_view text, std::span<const std::size_t> positions) {
  const auto& [embedding, hidden, output] = parameters_;
  const auto batch = std::ssize(positions);
  inputs_.clear();
  for (const std::size_t position : positions) {
    for (const char byte : text.substr(position - context, context)) inputs_.push_back(byte);
  }
  embedded_ = stored(embedding.weight(Eigen::all, inputs_).reshaped(context * width, batch));
  hidden_ = stored(stored(hidden.weight) * embedded_).cwiseMax(0);
  logits_ = stored(stored(output.weight) * hidden_);

  const Matrix logits = logits_.rowwise() - logits_.colwise().maxCoeff().eval();
  error_ = logits.array().exp();
  float loss = 0;
  for (Eigen::Index i = 0; i < batch; ++i) {
    const auto target = static_cast<unsigned char>(text[positions[i]]);
    const float sum = error_.col(i).sum();
    loss += std::log(sum) - logits(target, i);
    error_.col(i) /= sum;
    error_(target, i) -= 1;
  }
  return loss / static_cast<float>(batch);
}

void Model::backward(float scale) {
  auto& [embedding, hidden, output] = parameters_;
  const Matrix d_logits = stored(error_ * (scale / global_batch));
  const Matrix d_hidden =
      (hidden_.array() > 0).select(stored(stored(output.weight).transpose() * d_logits), 0);
  const Matrix d_embedded = stored(stored(hidden.weight).transpose() * d_hidden);
  Matrix d_embedding = Matrix::Zero(width, vocabulary);
  for (Eigen::Index i = 0; i < std::ssize(inputs_); ++i) {
    d_embedding.col(inputs_[i]) += d_embedded.col(i / context).segment(i % context * width, width);
  }
  store_gradient(output, d_logits * hidden_.transpose());
  store_gradient(hidden, d_hidden * embedded_.transpose());
  store_gradient(embedding, d_embedding);
}

std::vector<scalekeeper::Tensor> Model::gradients() {
  using scalekeeper::DType;
  std::vector<scalekeeper::Tensor> tensors;
  for (Parameter& each : parameters_) {
    const auto count = static_cast<std::size_t>(each.weight.size());
    if (half_precision_) {
      tensors.push_back(
          {each.half_gradient.data(), count, DType::fp16, each.name, each.gradient.data()});
    } else {
      tensors.push_back({each.gradient.data(), count, DType::fp32, each.name});
    }
  }
  return tensors;
}

std::optional<scalekeeper::Origin> Model::find_origin() const {
  std::array<HalfMatrix, 3> outputs{embedded_.cast<Eigen::half>(), hidden_.cast<Eigen::half>(),
                                    logits_.cast<Eigen::half>()};
  std::array<scalekeeper::Tensor, 3> named;
  for (std::size_t layer = 0; layer < named.size(); ++layer) {
    named[layer] = {outputs[layer].data(), static_cast<std::size_t>(outputs[layer].size()),
                    scalekeeper::DType::fp16, parameters_[layer].name};
  }
  return scalekeeper::first_not_finite(named);
}

void Model::update(float learning_rate) {
  ++updates_;
  const auto rate = static_cast<float>(learning_rate * std::sqrt(1 - std::pow(0.99, updates_)) /
                                       (1 - std::pow(0.9, updates_)));
  for (Parameter& each : parameters_) {
    each.mean = 0.9F * each.mean + 0.1F * each.gradient;
    each.variance = 0.99F * each.variance + 0.01F * each.gradient.cwiseAbs2();
    each.weight.array() -= rate * each.mean.array() / (each.variance.array().sqrt() + 1e-10F);
  }
}

void Model::inflate_activations() {
  parameters_[1].weight *= 0x1p15F;
  parameters_[2].weight *= 0x1p-15F;
}
